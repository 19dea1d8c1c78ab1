"""What a multi-view data set holds, as a run would read it."""

from pathlib import Path
from typing import Any

from fedclust.data.disclosure import pool_categories
from fedclust.data.readers import read_multiview
from fedclust.data.readers.dataset import Layout
from fedcv.data.policy import SitePolicy


def inspect(path: Path, **options: Any) -> tuple[dict[str, Any], list[str]]:
    """What ``fedcv inspect`` prints: as JSON values, and as lines."""
    data = pool_categories(read_multiview(path, Layout.of(**options)), SitePolicy().fewest)
    found = {
        "samples": len(data),
        "classes": len(data.classes),
        "views": [view.width for view in data.views],
        "view_names": [view.name for view in data.views],
        "samples_by_view": data.present.sum(0).tolist(),
        "sites": len(set(data.sites or ())),
        "notes": data.notes + data.notices,
    }
    classes = f"{len(data.classes)} classes" if data.classes else "no labels"
    lines = [f"{path}: {len(data)} samples, {len(data.views)} views, {classes}"]
    lines += [f"view {view.name}: {view.width} features, for {view.present.sum()} samples" for view in data.views]
    return found, lines + data.notes + data.notices
