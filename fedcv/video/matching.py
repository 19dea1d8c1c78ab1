"""Finding which people of different cameras are one and the same, when no one has linked their labels."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def has_local_identities(model: Any) -> bool:
    return getattr(model, "description", {}).get("identities") == "local"


def local_name(camera: str, number: int) -> str:
    return f"camera {camera}, person {number}"


def match_people(means: Tensor, names: list[str], known: Tensor) -> Tensor:
    """Each local identity's group [C], from the mean embeddings [C, d] of those that are ``known`` [C].

    Two people on two cameras match if each is the other's nearest there, and if their cosine is above the mean of those
    to their nearest on their own cameras, who are surely someone else. Matches join groups, the closest first, unless
    a group would have two people of one camera. A group's number is that of its first member.
    """
    cameras, units = [name.rpartition(", person ")[0] for name in names], F.normalize(means.float().cpu(), dim=1)
    rows: dict[str, list[int]] = {}
    for row in known.nonzero().flatten().tolist():
        rows.setdefault(cameras[row], []).append(row)
    people = [torch.tensor(own) for own in rows.values() if len(own) > 1]
    stranger = torch.zeros(len(names))
    for own in people:
        stranger[own] = (units[own] @ units[own].T).fill_diagonal_(-1).amax(1)
    matches: list[tuple[float, int, int]] = []
    for here, there in combinations(people, 2):
        cosines = units[here] @ units[there].T
        closest, nearest = cosines.max(1)
        mutual = cosines.argmax(0)[nearest] == torch.arange(len(here))
        kept = mutual & (closest > (stranger[here] + stranger[there[nearest]]) / 2)
        matches += zip(closest[kept].tolist(), here[kept].tolist(), there[nearest][kept].tolist(), strict=True)
    groups = [{row} for row in range(len(names))]
    for _, one, other in sorted(matches, reverse=True):
        joined = groups[one] | groups[other]
        if len({cameras[row] for row in joined}) == len(joined):
            for row in joined:
                groups[row] = joined
    return torch.tensor([min(group) for group in groups], device=means.device)
