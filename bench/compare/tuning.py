"""Run `llama-gateway tune` for a headline workload, and keep its settings for later runs."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import orjson

from bench import servers
from bench.compare.columns import Lab
from bench.compare.natural import SHAPES
from bench.compare.plan import WORKLOADS


@dataclass(frozen=True)
class Tuner:
    lab: Lab
    folder: Path
    minutes: float
    scale: float = 1
    borrowed: str | None = None  # a workload whose settings serve those that have none

    def source(self, name: str) -> str:
        """The workload on whose traffic the settings for `name` are tuned."""
        return name if self.has(name) else self.borrowed or name

    def has(self, name: str) -> bool:
        return self._result(name).exists()

    def forget(self, name: str) -> None:
        self._result(name).unlink(missing_ok=True)

    def settings(self, name: str) -> dict[str, str]:
        source = self.source(name)
        if not self.has(source):
            self._tune(source)
        return dict(orjson.loads(self._result(source).read_bytes())["settings"])

    def _result(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def _tune(self, name: str) -> None:
        shape, setup = SHAPES[name], WORKLOADS[name].setup
        bodies, found = self.lab.scratch / "bodies.jsonl", self.lab.scratch / "tuned.json"
        bodies.write_bytes(b"\n".join(map(orjson.dumps, shape.for_tuning(self.scale))))
        command = [servers.GATEWAY_PROGRAM, "tune", *self.lab.gateway_arguments]
        command += ["--bodies", str(bodies), "--callers", str(shape.callers)]
        command += ["--minutes", str(self.minutes), "--json", str(found)]
        print(f"Tuning for {name}", flush=True)
        with self.lab.container(setup) as wrapper:
            env = servers.environment(**self.lab.env(setup))
            done = subprocess.run(
                [*wrapper, *command], env=env, stdout=subprocess.PIPE, text=True, check=False
            )
        print(done.stdout, flush=True)
        if done.returncode:
            raise SystemExit(f"Tuning for {name} failed, so the tuned column was not measured.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._result(name).with_suffix(".txt").write_text(done.stdout)
        self._result(name).write_bytes(found.read_bytes())
