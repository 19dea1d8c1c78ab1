"""The subcommands, on LightningCLI."""

import json
import os
import shlex
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from fedcv.cli import comparison, deployment, inspection, prediction
from fedcv.cli.former import parse_either_way
from fedcv.cli.parser import ConfigAction, Parser, as_mistake
from fedcv.console import format_bytes, say
from fedcv.errors import FedCVError, require
from fedcv.report import write_report
from fedcv.run.configs import load_yaml, shipped_configs
from fedcv.run.trainer import Trainer
from fedcv.storage.run_folder import RunFolder
from fedcv.version import __version__

_EXAMPLES = """
Examples: "fedcv fit --config demo --config method/fedcvu" needs no data.
"fedcv fit --config clips --config method/fedcvu --data.path clips.csv --data.unseen_cameras [4,5]" trains on yours.
"fedcv fit --config multiview --data.path views/ --model.num_clusters 8" clusters multi-view data.
"fedcv fit --config runs/a/config.yaml --ckpt_path last" resumes.
"fedcv compare study/nixmas --data.path nixmas/" runs a whole comparison, and reports on it.
"fedcv serve" and "fedcv join" take the same configs as fit, and run them across machines.
"""
_PLAIN_COMMANDS = {
    "predict": (prediction.parser, prediction.run),
    "calibrate": (prediction.calibrate_parser, prediction.calibrate),
    "inspect": (inspection.parser, inspection.run),
    "compare": (comparison.compare_parser, comparison.compare),
    "report": (comparison.report_parser, comparison.report),
    "keys": (deployment.keys_parser, deployment.make_keys),
}
"""Those that need no trainer."""


class FederatedCLI(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments or ["--help"]
        super().__init__(
            trainer_class=Trainer,  # type: ignore[arg-type]
            save_config_callback=None,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={
                "prog": "fedcv",
                "description": "Federated learning for cameras and other multi-view data.",
                "version": __version__,
                "epilog": _EXAMPLES,
                "fit": {"usage": "fedcv fit --config DATA [--config METHOD ...] [options]", "epilog": _EXAMPLES},
                "test": {"usage": "fedcv test --config RUN/config.yaml [options]"},
            },
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"fit": {"model", "datamodule"}, "test": {"model", "datamodule"}}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return Parser(**kwargs)

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        super().setup_parser(*args, **kwargs)
        parsers = {name: describe() for name, (describe, _) in _PLAIN_COMMANDS.items()}
        for name, parser in (parsers | {name: self._site_parser(name) for name in deployment.OPTIONS}).items():
            self.parser._subcommands_action.add_subcommand(name, parser, help=parser.description)  # type: ignore[union-attr]
        fit = self._subcommand_parsers["fit"]
        assert isinstance(fit, Parser)
        for parser in (fit, self._subcommand_parsers["serve"]):  # type: ignore[assignment]
            parser.add_argument("--report", type=bool, default=True, help="Write the run's report when it is over.")
        fit.also_describe = [
            ("data", "fedcv.video.ClipDataModule"),
            ("model", "fedcv.video.ActionClient"),
            ("data", "fedclust.MultiViewDataModule"),
            ("model", "fedclust.CCAClient"),
        ]
        self._subcommand_parsers["test"].add_argument("--json", action="store_true", help="Print one JSON object.")

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        """Options take a while to add, so only the command that is given gets them."""
        if subcommand in self._arguments:
            return super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        return Parser(**kwargs)

    def _site_parser(self, name: str) -> Parser:
        usage = f"fedcv {name} --address HOST:PORT --keys DIR --config DATA [--config METHOD ...] [options]"
        self._subcommand_parsers[name] = parser = Parser(description=deployment.DESCRIPTIONS[name], usage=usage)
        for option, how in deployment.OPTIONS[name].items():
            parser.add_argument(f"--{option}", **how)
        if name in self._arguments:
            self._add_arguments(parser)
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        shipped = ", ".join(shipped_configs())
        parser.add_argument(
            "-c",
            "--config",
            action=ConfigAction,
            help=f"A YAML file or a shipped config. Later ones win. Shipped: {shipped}.",
        )
        parser.add_class_arguments(Trainer, "trainer", instantiate=True, skip={"seed"})
        parser.add_subclass_arguments(LightningModule, "model", fail_untyped=False, required=False)
        parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False, required=False)

        assert parser.groups is not None
        parser.groups["model"].title, parser.groups["data"].title = "The client module", "The data"

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        compares = self._arguments[0] == "compare"
        arguments, passed = comparison.split_fit_options(self._arguments) if compares else (self._arguments, [])
        self.config = parse_either_way(parser, self._subcommand_parsers.get(arguments[0]), arguments)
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
        require(options.get("model"), "No model is set. Start with a data config, such as --config demo or clips.")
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
            _PLAIN_COMMANDS[subcommand][1](self.config[subcommand])
        elif subcommand in ("fit", "serve"):
            self._fit(self._made.trainer)
        elif subcommand == "join":
            deployment.join(self._made, load_yaml(self._config_text()), self._options)
        else:
            scores = self._made.trainer.test(self._made.model, self._made.get("data"), self._options.ckpt_path)
            if self._made.trainer.is_global_zero:
                print(json.dumps(scores) if self._options.json else _table(scores))

    def _fit(self, trainer: Trainer) -> None:
        serves = self.subcommand == "serve"
        if not serves and not trainer.is_global_zero:
            trainer.fit(self._made.model, self._made.get("data"))
            return
        if self._picks_folder:
            trainer.run_dir = _new_run_dir()
            self._options.trainer.run_dir = str(trainer.run_dir)
        trainer.config_text = self._config_text
        try:
            if serves:
                summary = deployment.serve(self._made, load_yaml(self._config_text()), self._options)
            else:
                summary = trainer.fit(self._made.model, self._made.get("data"), self._options.ckpt_path)
        except FedCVError:
            if self._picks_folder and trainer.run_dir and not RunFolder(trainer.run_dir).holds_results():
                shutil.rmtree(trainer.run_dir)  # it was made a moment ago, for a run that never started
            raise
        except (KeyboardInterrupt, OSError):
            if trainer.run_dir is not None and (config := RunFolder(trainer.run_dir).config).exists():
                again = f"fedcv fit --config {shlex.quote(str(config))} --ckpt_path last"
                if serves:
                    again = f"the same command, with --trainer.run_dir {shlex.quote(str(trainer.run_dir))}"
                    again += " and without --trainer.overwrite" * self._options.trainer.overwrite
                say(f"Stopped. To continue: {again}")
            raise
        print(_table(summary["metrics"]))
        for topic, remark in summary["remarks"].items():
            print(f"{topic.capitalize()}: {remark}.")
        traffic = format_bytes(summary["bytes_per_client"])
        print(f"{summary['rounds']} rounds, {traffic} a client. The run is in {trainer.run_dir}.")
        if self._options.report and trainer.run_dir:
            print(f"Its report is {write_report(trainer.run_dir)}.")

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
    for key in ("ckpt_path", "report", *deployment.OPTIONS["serve"], *deployment.OPTIONS["join"]):
        options.pop(key, None)
    options.trainer.overwrite = False
    for key in ("data.init_args.path", "data.init_args.cache_dir", "data.init_args.sites"):
        if isinstance(value := options.get(key), str | os.PathLike) and (path := Path(value).expanduser()).exists():
            options[key] = str(path.resolve())
    return options


def _table(scores: dict[str, float]) -> str:
    """A row for each group of sites, and a column for each score."""
    rows: dict[str, dict[str, float]] = {}
    for name, value in scores.items():
        group, _, score = name.rpartition("/")
        rows.setdefault(group, {})[score] = value
    columns = {score: max(len(score), 6) + 2 for row in rows.values() for score in row}
    margin = max(map(len, rows), default=0)
    lines = [" " * margin + "".join(score.rjust(width) for score, width in columns.items())]
    for group, row in rows.items():
        cells = ((_number(row[score], score) if score in row else "").rjust(width) for score, width in columns.items())
        lines.append(group.ljust(margin) + "".join(cells))
    return "\n".join(lines) if scores else "The data has nothing to score."


def _number(value: float, score: str) -> str:
    return f"{value:.0f}" if score in ("queries", "skipped") else f"{value:.4f}"
