"""What real sites agree on before they cluster: the views, and the class names if they have labels to score with."""

from typing import Any

import numpy as np

from fedclust.data.holdings import BY_VIEW, VERTICAL_ADVICE
from fedclust.data.readers.columns import DATE, expanded, sources_of
from fedclust.data.scenarios import require_linked
from fedcv.data.sites import agreed_names, common_description
from fedcv.data.tables import natural_key
from fedcv.errors import listing, require


def agree_on_views(offers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Views are matched by name. An offer has a ``description``, and ``links``, which of its views share samples."""
    description = common_description(offers, apart_from=("views", "classes", "clients", "skipped_columns"))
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
    if description.get("holding") in BY_VIEW:  # the sites' ids will show whether the views are linked
        names.sort(key=natural_key)
    else:
        require_linked(names, links, f" This method adds up sums over each site's own samples. {VERTICAL_ADVICE}")
    description["views"] = [views[name][1] for name in names]
    description["classes"] = agreed_names({site: found["classes"] for site, found in held.items()}, "label")
    description["clients"] = sum(found["clients"] for found in held.values())
    return {"description": description}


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
        require(one["width"] == other["width"], f"View {one['name']} has {widths}.")
        return one | gaps
    ours, theirs = (dict.fromkeys(sources_of(v["columns"] or [], v.get("kinds", {}))) for v in (one, other))
    lonely = listing(sorted(ours.keys() ^ theirs.keys()))
    require(not lonely, f"In view {one['name']}, only one of {owner} and {site} uses {lonely}. Set data.skip_columns.")
    columns = expanded(list(ours), kinds)
    return one | gaps | {"width": len(columns), "columns": columns, "kinds": kinds}
