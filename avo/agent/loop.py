"""Run the model's tool calls, save, let the supervisor look, ask the model, repeat."""

from avo import toolbox
from avo.agent import supervisor
from avo.agent.context import Conversation
from avo.agent.patience import Patience
from avo.errors import AvoError
from avo.models.model import Finished, Model, Unavailable, Unreadable
from avo.run.control import Unwell
from avo.run.run import Run

MAX_REFUSALS = 3
KEEPS_REFUSING = f"The model refused {MAX_REFUSALS} times in a row. Look at the task's brief and files."


def work(run: Run, model: Model) -> str:
    """Returns why it stopped."""
    conversation, patience, refusals = Conversation(run, model), Patience(run), 0
    run.redoing = bool(conversation.unanswered())
    while refusals < MAX_REFUSALS:
        try:
            for call in conversation.unanswered():
                toolbox.call(run, call.tool, call.arguments, call.id)
                patience.succeeded()
            supervisor.hear_user(run)
            run.store.save()
            if reason := run.spent():
                return reason
            with patience.one_reply():
                if model.window and (cause := run.signals.trouble()):
                    supervisor.review(run, model, cause, conversation.room)
                    continue
                reply = model.reply(conversation.next_prompt())
            run.record(reply)
            patience.succeeded()
            refusals = refusals + 1 if reply.stop == "refused" else 0
        except Finished as finished:
            return str(finished)
        except Unreadable as error:
            conversation.start_afresh(str(error))
        except Unavailable as error:
            patience.wait_for_model(error)
        except Unwell as error:
            patience.wait_for_machine(error)
    raise AvoError(KEEPS_REFUSING)
