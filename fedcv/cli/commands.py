"""The subcommands, on LightningCLI."""

import json
import os
import shlex
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from fedcv import video
from fedcv.cli import comparison, deployment, evaluation, export, inspection, prediction, tracking
from fedcv.cli.options import NO_MODEL, OWN_OPTIONS, PLAIN_COMMANDS, PROGRAM, TRAINING_COMMANDS
from fedcv.cli.options.sites import SITE_OPTIONS
from fedcv.cli.options.studies import split_fit_options
from fedcv.cli.parser import Parser, add_run_options, as_mistake
from fedcv.cli.unused import warn_of_unused
from fedcv.data.tables import text_encoding
from fedcv.errors import FedCVError, listing, require
from fedcv.report import write_report
from fedcv.run.configs import load_yaml
from fedcv.run.trainer import Trainer
from fedcv.storage.files import remove_if_empty
from fedcv.storage.run_folder import REPORT, RunFolder
from fedcv.system.console import format_bytes, say, scores_by_group

_PLAIN_COMMANDS = {
    "predict": prediction.run,
    "calibrate": prediction.calibrate,
    "track": tracking.run,
    "evaluate": evaluation.run,
    "export": export.run,
    "inspect": inspection.run,
    "compare": comparison.compare,
    "report": comparison.report,
    "keys": deployment.make_keys,
    "hub": deployment.hub,
}
"""Those that need no trainer."""


class FederatedCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        for name in dir(video):  # a class may be given by its name alone, once it has been imported
            getattr(video, name)
        self._arguments = arguments
        super().__init__(
            trainer_class=Trainer,  # type: ignore[arg-type]
            save_config_callback=None,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={**PROGRAM, **{name: dict(TRAINING_COMMANDS[name]) for name in self.subcommands()}},
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"fit": {"model", "datamodule"}, "test": {"model", "datamodule"}}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return Parser(**kwargs)

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        """Options take a while to add, so only the command that is given gets them. ``screen`` has checked its name."""
        super().setup_parser(*args, **kwargs)
        command, subcommands = self._arguments[0], self.parser._subcommands_action
        if command in PLAIN_COMMANDS:
            subcommands.add_subcommand(command, PLAIN_COMMANDS[command]())  # type: ignore[union-attr]
            return
        if command in SITE_OPTIONS:
            self._subcommand_parsers[command] = parser = Parser(**TRAINING_COMMANDS[command])
            self._add_arguments(parser)
            if command == "submit":
                parser.add_argument("folder", type=str)
            subcommands.add_subcommand(command, parser)  # type: ignore[union-attr]
        for option, how in OWN_OPTIONS[command].items():
            self._subcommand_parsers[command].add_argument(f"--{option}", **how)

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        if subcommand == self._arguments[0]:
            return super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        return Parser(**kwargs)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_run_options(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        compares = self._arguments[0] == "compare"
        arguments, passed = split_fit_options(self._arguments) if compares else (self._arguments, [])
        self.config = parser.parse_args(arguments)
        if compares:
            self.config.compare.fit_options = passed

    def _parse_ckpt_path(self) -> None:
        """Lightning would unpickle the checkpoint here."""

    def _set_seed(self) -> None:
        if self.subcommand not in _PLAIN_COMMANDS:
            super()._set_seed()

    def instantiate_classes(self) -> None:
        if self.subcommand in _PLAIN_COMMANDS:
            return
        self._options = options = self.config[str(self.subcommand)]
        require(options.get("model"), NO_MODEL)
        if self.subcommand == "submit":  # which builds them as the hub will
            return
        self._picks_folder = (
            self.subcommand in ("fit", "serve") and not options.trainer.run_dir and options.get("ckpt_path") != "last"
        )
        if self.subcommand == "serve":
            options.trainer.checkpoint_every = 1  # sites keep only the state that the last round left
        if self._picks_folder:
            options.trainer.run_dir = "runs"  # until every option has been checked
        try:
            self._made = self._parser(self.subcommand).instantiate(options)
        except ValueError as error:
            raise as_mistake(str(error), error) from error.__cause__

    def _run_subcommand(self, subcommand: str) -> None:
        if subcommand in _PLAIN_COMMANDS:
            with text_encoding(self.config[subcommand].get("encoding")):
                _PLAIN_COMMANDS[subcommand](self.config[subcommand])
        elif subcommand in ("fit", "serve"):
            self._fit(self._made.trainer)
        elif subcommand == "submit":
            deployment.submit(load_yaml(self._config_text()), self._options, self._arguments)
        elif subcommand == "join":
            deployment.join(self._made, load_yaml(self._config_text()), self._options, self._arguments)
        else:
            scores = self._made.trainer.test(self._made.model, self._made.get("data"), self._options.ckpt_path)
            if self._made.trainer.is_global_zero:
                print(json.dumps(scores) if self._options.json else scores_by_group(scores))

    def _fit(self, trainer: Trainer) -> None:
        serves = self.subcommand == "serve"
        if not serves and not trainer.is_global_zero:
            trainer.fit(self._made.model, self._made.get("data"))
            return
        made = [] if Path("runs").exists() else [Path("runs")]
        if self._picks_folder:
            trainer.run_dir = _new_run_dir()
            self._options.trainer.run_dir = str(trainer.run_dir)
        trainer.config_text = self._config_text
        warn_of_unused(self._arguments, trainer, self._made.model)
        page = (trainer.run_dir or Path()) / REPORT / "index.html"
        try:
            if serves:
                summary = deployment.serve(self._made, load_yaml(self._config_text()), self._options)
            else:
                summary = trainer.fit(self._made.model, self._made.get("data"), self._options.ckpt_path)
        except FedCVError:
            if self._picks_folder and trainer.run_dir:  # they were made a moment ago
                remove_if_empty(trainer.run_dir, *made)
            raise
        except (KeyboardInterrupt, OSError):
            folder = trainer.run_dir and RunFolder(trainer.run_dir)
            if folder and folder.config.exists() and not folder.summary.exists():
                again = f"fedcv fit --config {shlex.quote(str(folder.config))} --ckpt_path last"
                if serves:
                    again = f"the same command, with --trainer.run_dir {shlex.quote(str(trainer.run_dir))}"
                    again += " and without --trainer.overwrite" * self._options.trainer.overwrite
                say(f"Stopped. To continue: {again}")
            raise
        print(scores_by_group({name: score for name, score in summary["metrics"].items() if score is not None}))
        print(*_client_lines(summary, self._made.model), sep="", end="")
        for topic, remark in summary["remarks"].items():
            print(f"{topic.capitalize()}: {remark}.")
        for name in getattr(self._made.get("data"), "exports", ()):
            if trainer.run_dir and (trainer.run_dir / name).exists():
                print(f"The results for each sample are in {trainer.run_dir / name}.")
        traffic = format_bytes(summary["bytes_per_client"])
        print(f"{summary['rounds']} rounds, {traffic} per client. The run is in {trainer.run_dir}.")
        if self._options.report and trainer.run_dir:
            current = page.exists() and page.stat().st_mtime_ns >= RunFolder(trainer.run_dir).summary.stat().st_mtime_ns
            print(f"Its report is {page if current else write_report(trainer.run_dir)}.")

    def _config_text(self, **chosen: Any) -> str:
        options = _for_the_record(self._options)
        options.trainer.update(Namespace(**chosen))
        return self._parser(self.subcommand).dump(options, format="yaml", skip_unset=False, skip_validation=True)


def _new_run_dir() -> Path:
    """Create the first free runs/N, so that runs started together get different folders."""
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        try:
            (path := Path("runs", str(number))).mkdir()
            break
        except FileExistsError:
            continue
    return path


def _for_the_record(options: Namespace) -> Namespace:
    """The options as config.yaml holds them: valid from any folder, and with no standing order to overwrite."""
    options = options.clone()
    for key in ("ckpt_path", "report", "folder", *(name for own in SITE_OPTIONS.values() for name in own)):
        options.pop(key, None)
    options.trainer.overwrite = False
    for key in ("data.init_args.path", "data.init_args.cache_dir", "data.init_args.sites", "trainer.init_from"):
        if isinstance(value := options.get(key), str | os.PathLike) and (path := Path(value).expanduser()).exists():
            options[key] = str(path.resolve())
    return options


def _client_lines(summary: dict[str, Any], model: LightningModule) -> Iterator[str]:
    if groups := [group for group in summary.get("personal", ()) if "/" not in group]:
        yield f"For {listing(filter(None, groups)) or 'these'} scores, each client used its own model.\n"
    by_client = summary.get("by_client", {})
    for name in [name for name in (*getattr(model, "headline_scores", ()), *by_client) if name in by_client][:1]:
        found = by_client[name]
        spread = f"{found['mean']:.4f} ± {found['std']:.4f}, and {found['worst_tenth']:.4f} for the worst tenth"
        yield f"Over {len(found['clients'])} clients, {name} is {spread}.\n" * (len(found["clients"]) > 1)
