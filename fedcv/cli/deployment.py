"""``fedcv keys``, ``serve``, ``hub``, ``submit`` and ``join``: a federation of real sites."""

from argparse import ArgumentParser
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli import hub_folder
from fedcv.cli.options.sites import OPERATORS_OWN
from fedcv.cli.parser import as_mistake
from fedcv.cli.site_options import read_allowance, split_names
from fedcv.cli.unused import warn_of_unused
from fedcv.data.policy import MINIMUM, PERMISSIONS, SAMPLES, SitePolicy
from fedcv.deploy import server
from fedcv.deploy.building import Builder, Parts, SiteBuilder
from fedcv.deploy.connection import Connection, Door, keys_module
from fedcv.deploy.host import Host
from fedcv.deploy.hub import keep_hub
from fedcv.deploy.joining import attend, connected
from fedcv.deploy.queue import PENDING, HubFolder, Job, sites_in
from fedcv.deploy.settings import for_sites, own_options, shared_settings
from fedcv.deploy.standing import StandingSite
from fedcv.errors import require, require_choice, require_positive, warn_unused
from fedcv.run.origin import find_origin
from fedcv.run.setup import Setup
from fedcv.storage.vault import Budget
from fedcv.study.options import set_by_user
from fedcv.system.console import say, time_stamps

_USUAL_DELTA = 1e-4


def make_keys(options: Namespace) -> None:
    folder, hosts, sites = Path(options.folder).expanduser(), split_names(options.host), split_names(options.sites)
    require(hosts or sites or folder.is_dir(), "Give --host and --sites, as in --host hub.example.org --sites a,b.")
    keys = keys_module()
    earlier = keys.make_keys(folder, hosts, sites)
    if hosts:
        print(f"Move {folder / 'server'} to the server.")
    for site in (*earlier, *sites) if not hosts else ():
        print(f"Copy {folder / 'server' / 'sites' / site}.pub to the server's folder sites.")
    for site in earlier:
        print(f"Copy {folder / site / keys.TRUSTED} to the keys at {site}, which then knows every later site.")
    for site in sites:
        print(f"Move {folder / site} to {site}.")
    print(f"Keep {folder / keys.AUTHORITY} away from the server: it certifies new sites.")


def serve(made: Namespace, config: dict[str, Any], options: Namespace) -> dict[str, Any]:
    """``made`` has the trainer, the model and the data that ``config`` describes."""
    parts, patience = _parts(made), server.Patience(options.timeout, options.quorum)
    with time_stamps():
        return server.serve(parts, config, options.send_embeddings, Door(_connection(options, options.sites)), patience)


def hub(options: Namespace) -> None:
    door, patience = Door(_connection(options, options.sites)), server.Patience(options.timeout, options.quorum)
    with time_stamps():
        with suppress(KeyboardInterrupt):
            keep_hub(HubFolder(Path(options.folder)).create(), door, patience)
        say("The hub has stopped. Started again, it goes on where it was.")


def submit(config: dict[str, Any], options: Namespace, words: list[str]) -> None:
    """Check the run as far as that is possible without the sites, and queue it."""
    folder, start = HubFolder(Path(options.folder)), config["trainer"].pop("init_from")
    config["trainer"] |= {"site_policy": None, "run_dir": None}
    try:
        trainer, model, data = Builder().build(config, run_dir=folder.path)
    except ValueError as error:
        raise as_mistake(str(error), error) from error.__cause__
    server.check_trainer(trainer)
    Setup(model, data, trainer.callbacks, trainer.plan)
    warn_of_unused(words, trainer, model)
    theirs = {f"data.{name}" for name in own_options(type(data))} | {"trainer.site_policy", "data.encoder.device"}
    for option in sorted(theirs & (given := set_by_user(words))):
        warn_unused(option, "each site sets that for itself, in fedcv join")
    if "trainer.run_dir" in given:
        warn_unused("trainer.run_dir", "a hub keeps its runs in its own folder")
    job = Job(config, for_sites(config), trainer.plan.rounds, options.name or "")
    job.send_embeddings = options.send_embeddings
    if options.sites is not None:
        keys_module().check_names(sites := split_names(options.sites))
        job.sites = hub_folder.known_sites(folder, sites)
    if start is not None:
        job.init_from = str(Path(start).expanduser().resolve())
        parent = folder.maker_of(job.init_from)
        if not (parent and parent.state in PENDING) and (origin := find_origin(Path(job.init_from), None)):
            job.inherited = sites_in(origin.about.get("notes", {}).get("lineage", []))
    hub_folder.queue(folder.create(), job, options.wait)


def join(made: Namespace, config: dict[str, Any], options: Namespace, words: list[str]) -> None:
    """``words`` is the command line."""
    rules, (trainer, model, data) = _rules(options, words), _parts(made)
    for name in ("stay", "allow_classes", "allow_models"):
        require(not options[name], f"--{name} needs --stay, typed in full. Without it, a site runs its own config.")
    run = trainer.callbacks, trainer.plan, trainer.fabric, shared_settings(config, data, options.send_embeddings)
    where = trainer.run_dir, getattr(data, "path", None)
    with (
        time_stamps(),
        connected(_connection(options, options.name), *rules, *where) as (premises, node),
        closing(Host(premises, model, data, *run)) as host,
    ):
        attend(host, node)
    print("The run is over." + (f" This site's files are in {host.folder}." if host.folder else ""))


def stay(words: list[str]) -> None:
    """``fedcv join --stay``. It has no run's config, so the parser of one cannot read its options."""
    options, allowance = read_allowance(words)
    rules, trainer = _rules(options, words), SiteBuilder((), allowance.options).trainer()
    server.check_trainer(trainer)
    where = trainer.run_dir, allowance.options.get("data.path")
    with time_stamps():
        with (
            suppress(KeyboardInterrupt),
            connected(_connection(options, options.name), *rules, *where) as (premises, node),
            closing(StandingSite(premises, allowance)) as site,
        ):
            say(f"Site {premises.name} stays for the runs of {options.address}, with {premises.policy}.")
            if "data.path" in allowance.options and "data.class_path" not in allowance.options:
                say("Runs may send its labels' names. If it holds clips of named people, add --data ReIDDataModule.")
            attend(site, node)
        say("The site has stopped. Started again, it goes on where it was.")


def _rules(options: Namespace, words: list[str]) -> tuple[SitePolicy, Budget | None]:
    """Only what the operator has typed counts, since a config often comes from someone else."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for name, kind in OPERATORS_OWN.items():
        parser.add_argument(f"--{name}", type=kind)
    for name, typed in vars(parser.parse_known_args(words)[0]).items():
        own = f"A config cannot set {name}, which is the site's own choice. Give --{name} to fedcv join."
        require(typed == options[name], own)
    for permission in (allowed := split_names(options.allow)):
        require_choice("fedcv join", "--allow", permission, PERMISSIONS)
    require(
        options.minimum_count is None or SAMPLES not in allowed,
        f"--allow {SAMPLES} lifts the minimum count. Give that or --minimum_count, not both.",
    )
    require_positive("fedcv join", epsilon=options.epsilon, delta=options.delta)
    require(options.epsilon or options.delta is None, "--delta needs --epsilon.")
    policy = SitePolicy(MINIMUM if options.minimum_count is None else options.minimum_count, tuple(allowed))
    return policy, Budget(options.epsilon, options.delta or _USUAL_DELTA) if options.epsilon else None


def _parts(made: Namespace) -> Parts:
    server.check_trainer(made.trainer)
    return Parts(made.trainer, made.model, made.get("data"))


def _connection(options: Namespace, names: str | None) -> Connection:
    return Connection(options.address, options["keys"], options.insecure, split_names(names))
