"""A run's folder: a file of rows for each step, written as they come, and the report on them."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import onnxruntime

from benchmarks.qualify.setting import Setting
from graphopt.errors import InputError
from graphopt.files import replacing
from graphopt.gpu import nvrtc
from graphopt.gpu.device import gpus
from graphopt.version import VERSION, generator_digest

FORMAT = 1
FAILURE = "failure"  # the key of a row that did not pass


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "GPU": ", ".join(f"{gpu.name} (sm_{gpu.architecture})" for gpu in gpus()) or "none",
        "CPU": f"{cpu[1] if cpu else 'unknown'}, {len(os.sched_getaffinity(0))} cores",
        "graphopt": f"{VERSION}, generator {generator_digest()}",
        "onnxruntime": onnxruntime.__version__,
        "NVRTC": nvrtc.version(),
    }


def _write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


def _cell(value):
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.{2 if value < 100 else 0}f}"
    return " ".join(str(value).replace("|", "/").split())


def _table(rows):
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    body = ([name, *(row.get(key, "") for key in columns)] for name, row in rows.items())
    lines = [["", *columns], ["---"] * (len(columns) + 1), *body]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


class Results:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.run = json.loads((self.folder / "run.json").read_text())
        self.setting = Setting(**self.run["setting"])

    @staticmethod
    def begun(folder, setting, machine):
        """A new run, or the one that is there if it is of the same thing."""
        text = json.dumps({"format": FORMAT, "setting": asdict(setting), "machine": machine})
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "run.json").exists() and (folder / "run.json").read_text() != text:
            raise InputError(
                f"{folder} holds a run with other options, code or hardware: choose another --out"
            )
        _write(folder / "run.json", text)
        return Results(folder)

    def log(self, step):
        return self.folder / f"{step}.log"

    def of(self, step):
        path = self.folder / f"{step}.json"
        return json.loads(path.read_text()) if path.exists() else {"rows": {}}

    def _update(self, step, **fields):
        _write(self.folder / f"{step}.json", json.dumps(self.of(step) | fields, indent=1))

    def add(self, step, name, row):
        self._update(step, rows=self.of(step)["rows"] | {name: row}, ending="was interrupted")

    def end(self, step, ending, seconds):
        self._update(step, ending=ending, seconds=round(seconds))

    def has_passed(self, step, name):
        return FAILURE not in self.of(step)["rows"].get(name, [FAILURE])

    def verdict(self, step):
        result = self.of(step)
        if any(FAILURE in row for row in result["rows"].values()):
            return "failed"
        ending = result.get("ending", "was not run")
        return "passed" if ending == "finished" else ending

    def write_report(self, steps):
        title = "on a GPU" if self.setting.on_gpu else "rehearsed without a GPU"
        summary = {
            name: {"result": self.verdict(name), "seconds": self.of(name).get("seconds", "")}
            for name in steps
        }
        parts = [f"# graphopt, {title}{', at tiny sizes' * self.setting.small}"]
        parts += ["\n".join(f"- {key}: {value}" for key, value in self.run["machine"].items())]
        parts += [_table(summary)]
        for name, step in steps.items():
            if rows := self.of(name)["rows"]:
                parts += [f"## {name}", " ".join(step.rows.__doc__.split()), _table(rows)]
        _write(self.folder / "report.md", text := "\n\n".join(parts) + "\n")
        return text
