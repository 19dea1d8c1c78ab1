"""What real sites agree on before they cluster: the views, and the class names if they have labels to score with."""

from typing import Any

import numpy as np

from fedclust.scenarios import require_linked
from fedcv.data.sites import agreed_names, common_description
from fedcv.errors import require


def agree_on_views(offers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Views are matched by name. An offer has a ``description``, and ``links``, which of its views share samples."""
    description = common_description(offers, apart_from=("views", "classes", "clients"))
    held = {site: offer["description"] for site, offer in offers.items()}
    views: dict[str, tuple[str, dict[str, Any]]] = {}
    for site in sorted(held, key=lambda site: -len(held[site]["views"])):
        for view in held[site]["views"]:
            owner, first = views.setdefault(view["name"], (site, view))
            require(
                first["width"] == view["width"],
                f"View {view['name']} has {first['width']} features at {owner}, and {view['width']} at {site}.",
            )
    names, links = list(views), np.zeros((len(views), len(views)), bool)
    for site, offer in offers.items():
        own = [names.index(view["name"]) for view in held[site]["views"]]
        require(
            len(own) == len(names) or not any("{" in names[number] for number in own),
            f"Site {site} has only some of the views, in a cell array, which does not say which they are. Save each "
            "view under its own name.",
        )
        links[np.ix_(own, own)] |= np.array(offer["links"])
    require_linked(names, links)
    description["views"] = [view for _, view in views.values()]
    description["classes"] = agreed_names({site: found["classes"] for site, found in held.items()}, "label")
    description["clients"] = sum(found["clients"] for found in held.values())
    return {"description": description}
