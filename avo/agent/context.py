"""The conversation: what the model is sent. It only ever grows; to shrink it, a fresh one opens from memory."""

from avo import files, toolbox
from avo.agent import supervisor
from avo.agent.briefing import ROOM, briefing, budget_left, prompt_text
from avo.agent.tokens import Counter
from avo.errors import AvoError
from avo.memory.events import Called, Event, Opened, Replied, Reviewed, Said, Sitting, Told, ToolCall
from avo.models.model import Model, Prompt, Turn
from avo.run.run import Run

TOKEN_LIMIT = 160_000  # every step pays for the whole conversation, so it ends well before a large window does
_BUDGET_EVERY = 5  # steps
_LAST_HOURS = 0.5  # then at every step, since a few slow ones can use them up
_WINDOW_SHARE = 0.6  # the rest is for one step's results, the hand-over and the model's own output


class Conversation:
    def __init__(self, run: Run, model: Model) -> None:
        assert run.memory.sitting
        self._run, self._system, self._tools = run, prompt_text("system"), toolbox.schemas()
        self._limit = model.window and min(run.memory.sitting.context or TOKEN_LIMIT, model.window * _WINDOW_SHARE)
        self.room = min(ROOM, int(self._limit or ROOM))
        """Characters of history in an opening: about a third of the limit."""
        self._signature = files.digest({}, model.name, self._system, self._tools)
        self._counter = Counter()
        self._turns: list[Turn] = []
        self._handing_over = False
        self._method = run.memory.sitting.method
        if run.conversation is not None:
            for event in run.store.since(run.conversation):
                self._follow(event)
        # Thinking blocks are bound to the model, the system prompt and the tools that they were made with.
        if self._turns and getattr(self._turns[0], "signature", None) != self._signature:
            self._turns = []
        run.watchers.append(self._follow)

    def _follow(self, event: Event | None) -> None:
        other_search = isinstance(event, Sitting) and event.method != self._method
        if event is None or other_search or (isinstance(event, Called) and event.id is None):
            self._turns = []  # a damaged line, or someone else's work: the model should see where the run stands now
        elif event.agent != self._run.agent:
            return
        elif isinstance(event, Opened):
            self._turns, self._handing_over = [event], False
        elif self._turns and isinstance(event, Replied | Called | Told):
            self._turns.append(event)
            self._handing_over |= isinstance(event, Told) and event.text == prompt_text("hand_over")
        elif self._turns and isinstance(event, Reviewed | Said) and event.text:
            self._turns.append(Told(text=supervisor.words(event)))

    def _last_step(self) -> tuple[Replied | None, list[Turn]]:
        """The latest reply, and what has followed it."""
        for index in reversed(range(len(self._turns))):
            if isinstance(reply := self._turns[index], Replied):
                return reply, self._turns[index + 1 :]
        return None, self._turns

    def unanswered(self) -> list[ToolCall]:
        """A reply that was cut short may have lost half an argument, so none of its calls is run."""
        reply, since = self._last_step()
        return reply.calls[sum(isinstance(turn, Called) for turn in since) :] if reply and reply.stop == "done" else []

    def next_prompt(self) -> Prompt:
        if self._turns and (news := self._run.news()):
            self._run.record(Told(text=news))
        reply, since = self._last_step()
        told = [turn.text for turn in since if isinstance(turn, Told)]
        handed_over = self._handing_over and prompt_text("hand_over") not in told
        if not self._turns or handed_over or (reply and reply.stop == "full"):
            self._open()
        elif reply and not self._handing_over:
            if reply.stop == "cut" and not any(text.startswith(prompt_text("cut")) for text in told):
                self._run.record(Told(text=prompt_text("cut")))
            elif not since:
                self._run.record(Told(text=f"{prompt_text('go_on')} {budget_left(self._run)}".strip()))
            elif not told and self._budget_is_due() and (left := budget_left(self._run)):
                self._run.record(Told(text=left))
            added = "".join(turn.result if isinstance(turn, Called) else turn.text for turn in since)
            # What a reply that was cut short has used is dropped with it.
            used = reply.usage.total - reply.usage.output * (reply.stop != "done")
            if self._limit and not self._counter.fits(added, self._limit - used):
                self._hand_over(reply)
        return Prompt(self._system, self._tools, self._turns, self._run.memory)

    def _budget_is_due(self) -> bool:
        hours = self._run.hours_left()
        return self._run.memory.steps % _BUDGET_EVERY == 0 or (hours is not None and hours < _LAST_HOURS)

    def _hand_over(self, reply: Replied) -> None:
        if reply is self._turns[1] and reply.usage.total - reply.usage.output > (self._limit or 0):
            raise AvoError(
                f"The opening alone takes {reply.usage.total - reply.usage.output:,} tokens, which leaves no room to "
                "work. Raise --context, or choose a model with a larger window."
            )
        self._run.record(Told(text=prompt_text("hand_over")))

    def start_afresh(self, cause: str) -> None:
        if not any(isinstance(turn, Replied) for turn in self._turns):
            raise AvoError(f"The model's service refuses even a fresh conversation ({cause}). Check the model's flags.")
        self._open()

    def _open(self) -> None:
        team = [prompt_text("team").format(agent=self._run.agent)] if self._run.agent else []
        self._run.record(Opened(text="\n\n".join([briefing(self._run, self.room), *team]), signature=self._signature))
