"""An OpenEvolve project as a task whose command is `driver.py`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError, model_validator

from avo.errors import UsageError, problems
from avo.tasks.scored import finding
from avo.tasks.scored.spec import Scored, validate
from avo.text import one_line

_DRIVER = ".avo/driver.py"
_START_SECONDS = 10
_LIMITS = ("timeout", "memory_limit_mb", "cascade_evaluation", "cascade_thresholds", "enable_artifacts")
APPLIED = {"avo", *(f"evaluator.{key}" for key in _LIMITS)}
"""The keys of a config that decide how a candidate is judged."""


class _Section(BaseModel):
    """The defaults are OpenEvolve's."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class _Evaluator(_Section):
    timeout: float = Field(default=300, gt=0, le=1e9)
    memory_limit_mb: float | None = Field(default=None, gt=0)
    cascade_evaluation: bool = True
    cascade_thresholds: list[float] = [0.5, 0.75, 0.9]
    use_llm_feedback: bool = False
    enable_artifacts: bool = True


class _Prompt(_Section):
    system_message: str = ""
    template_dir: str = ""


class _Database(_Section):
    feature_dimensions: list[str] = []


class _Config(_Section):
    evaluator: _Evaluator = _Evaluator()
    prompt: _Prompt = _Prompt()
    database: _Database = _Database()
    avo: dict[str, Any] = {}
    """Keys of task.toml."""


def config_file(file: Path) -> Path | None:
    """The config that counts for the project that `file` stands for."""
    if file.suffix in finding.CONFIGS:
        return file
    found = [path for glob in ("config*", "configs/*") for path in file.parent.glob(glob)]
    usable = (path for path in found if path.suffix in finding.CONFIGS)
    return min(usable, key=lambda path: (path.stem != "config", path.parent, path.stem), default=None)


def _read(file: Path | None) -> _Config:
    try:
        return _Config.model_validate(yaml.safe_load(file.read_bytes()) or {}) if file else _Config()
    except ValidationError as error:
        raise UsageError(f"{file}: {problems(error)}. Correct that.") from error
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read as YAML: {one_line(str(error), 300)}") from error


def _brief(root: Path, prompt: _Prompt) -> str:
    """A single word names a template."""
    message = prompt.system_message.strip()
    if not message.isidentifier():
        return message
    template = root / Path(prompt.template_dir).name / f"{message[:200]}.txt"
    return template.read_text("utf-8-sig", "replace").strip() if template.is_file() else ""


def load(file: Path) -> Scored:
    root, chosen = finding.project(file), config_file(file)
    programs, config = finding.programs(root), _read(chosen)
    program = file if file in programs else programs[0]
    evaluator = file if file.match("evaluat*.py") else finding.evaluator(root)
    assert evaluator
    if program.is_dir():
        raise UsageError(
            f"{program} is a folder, and an OpenEvolve evaluator takes one file. "
            "For a program of many files, write a task.toml (docs/scored.md)."
        )
    limits, aside = config.evaluator, f".avo/candidate/candidate_program{program.suffix}"
    settings = limits.model_dump() | {"features": config.database.feature_dimensions}
    declared = {
        "brief": _brief(root, config.prompt),
        "command": shlex.join([sys.executable, "-P", _DRIVER, evaluator.name, aside, json.dumps(settings)]),
        "paths": [program.name],
        "metric": "combined_score",
        "direction": "maximize",
        "timeout": limits.timeout * (3 if limits.cascade_evaluation else 1) + _START_SECONDS,
        "memory_gib": limits.memory_limit_mb and limits.memory_limit_mb / 1024,
    }
    for key in config.avo.keys() & {"command", "paths", "repo", "entry", "pattern"}:
        raise UsageError(f"{chosen}: `{key}` cannot be set under `avo`. Remove it, or write a task.toml.")
    notes = [f"{evaluator.name} gives the score, with {chosen.name if chosen else 'the default settings'}."]
    notes += ["use_llm_feedback is not applied: no model's opinion is part of the score."] * limits.use_llm_feedback
    helpers = {_DRIVER: Path(__file__).with_name("driver.py").read_bytes()}
    return Scored(file, root, validate(chosen or file, declared | config.avo), "openevolve", notes, helpers, aside)
