"""What real sites agree on before they cluster: the views, and the class names if they have labels to score with."""

from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from fedclust.data.holdings import BY_VIEW, VERTICAL_ADVICE
from fedclust.data.readers.categories import DATE, expanded, sources_of
from fedclust.data.scenarios import require_linked
from fedcv.data.sites import agreed_names, common_description
from fedcv.data.tables import natural_key
from fedcv.errors import listing, require

_RENAME = "If they are different views, give their tables different names."


def agree_on_views(offers: dict[str, dict[str, Any]], inherited: dict[str, list[str]], joins: bool) -> dict[str, Any]:
    """Views are matched by name. An offer has a ``description``, and ``links``, which of its views share samples.

    ``inherited`` has the categories of the model that the run starts from, by column in lower case. If the model
    ``joins`` views and no site links them, the sites are taken to hold other views of the same samples.
    """
    description = common_description(offers, apart_from=("views", "classes", "clients", "skipped_columns", "reading"))
    held = {site: offer["description"] for site, offer in offers.items()}
    views: dict[str, tuple[str, dict[str, Any]]] = {}
    for site in sorted(held, key=lambda site: -len(held[site]["views"])):
        for view in held[site]["views"]:
            owner, first = views.setdefault(view["name"], (site, view))
            views[view["name"]] = owner, _merged(first, view, owner, site)
    names, links = list(views), np.zeros((len(views), len(views)), bool)
    for site, offer in offers.items():
        own = [names.index(view["name"]) for view in held[site]["views"]]
        require(
            len(own) == len(names) or not any("{" in names[number] for number in own),
            f"Site {site} has only some of the views, in a cell array, which does not say which they are. Save each "
            "view under its own name.",
        )
        links[np.ix_(own, own)] |= np.array(offer["links"])
    if joins and connected_components(links, directed=False)[0] > 1:
        description["holding"] = "views"
    if description.get("holding") in BY_VIEW:  # the sites' ids will show whether the views are linked
        names.sort(key=natural_key)
    else:
        require_linked(names, links, f" This method adds up sums over each site's own samples. {VERTICAL_ADVICE}")
    description["views"] = [without_free_text(_with_categories(views[name][1], inherited)) for name in names]
    description["classes"] = agreed_names({site: found["classes"] for site, found in held.items()}, "label")
    description["clients"] = sum(found["clients"] for found in held.values())
    description.pop("reading", None)
    reading = _alike([found.get("reading", {}) for found in held.values()])
    return {"description": description | ({"reading": reading} if reading else {})}


def _with_categories(view: dict[str, Any], categories: dict[str, list[str]]) -> dict[str, Any]:
    if not (held := view.get("kinds")):
        return view
    kinds = {name: kind if kind == DATE else categories.get(name.casefold(), kind) for name, kind in held.items()}
    columns = expanded(sources_of(view["columns"], held), kinds)
    return view | {"width": len(columns), "columns": columns, "kinds": kinds}


def without_free_text(view: dict[str, Any]) -> dict[str, Any]:
    """A view's description, without the columns of text that have no categories."""
    require(
        view["width"],
        f"View {view['name']} has no features: all of its columns hold text in which no category is common.",
    )
    kinds = {name: kind for name, kind in view.get("kinds", {}).items() if kind}
    return {key: kinds if key == "kinds" else value for key, value in view.items() if key != "kinds" or kinds}


def _alike(readings: list[dict[str, Any]]) -> dict[str, Any]:
    """How the sites read their tables, wherever none contradicts another."""
    found = {}
    for key in dict.fromkeys(key for reading in readings for key in reading):
        first, *others = (reading[key] for reading in readings if key in reading)
        if isinstance(first, dict):
            found[key] = _alike([first, *others])
        elif all(other == first for other in others):
            found[key] = first
    return found


def _merged(one: dict[str, Any], other: dict[str, Any], owner: str, site: str) -> dict[str, Any]:
    """One view at two sites. A column of categories has those of both."""
    kinds = {**one.get("kinds", {})}
    for name, kind in other.get("kinds", {}).items():
        held = kinds.setdefault(name, kind)
        require(
            type(held) is type(kind), f"In view {one['name']}, {name} holds dates at only one of {owner} and {site}."
        )
        kinds[name] = kind if kind == DATE else sorted({*held, *kind}, key=natural_key)
    gaps = {"gaps": True} if other.get("gaps") else {}
    if not kinds:
        widths = f"{one['width']} features at {owner}, and {other['width']} at {site}"
        require(one["width"] == other["width"], f"View {one['name']} has {widths}. {_RENAME}")
        return one | gaps
    ours, theirs = (sources_of(view["columns"] or [], view.get("kinds", {})) for view in (one, other))
    lonely = listing(sorted(name for name in {*ours} ^ {*theirs} if kinds.get(name) != []))
    require(
        not lonely,
        f"In view {one['name']}, only one of {owner} and {site} uses {lonely}. Set data.skip_columns. {_RENAME}",
    )
    columns = expanded(ours, kinds)
    return one | gaps | {"width": len(columns), "columns": columns, "kinds": kinds}
