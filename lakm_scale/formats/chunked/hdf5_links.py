"""List the datasets of an HDF5 file under all their names, including those of soft and external links."""

import posixpath
from dataclasses import dataclass
from typing import Any

_MAX_LINK_DEPTH = 16  # the default limit of the HDF5 library


@dataclass(frozen=True)
class UnreadableLink:
    """A dangling link, or an external link, which is not followed because its target is not among the inputs."""

    reason: str  # a predicate and a remedy, to follow the name of the link in a message


def list_datasets(root: Any, member: str | None) -> dict[str, Any]:
    """Return each dataset or `UnreadableLink` by path. The path `member` may also pass through links to groups."""
    paths: list[str] = []
    root.visit_links(paths.append)
    if member is not None and _get_link(root, member.strip("/").split("/")[0]) is not None:
        paths.append(member.strip("/"))
    nodes = {path: _resolve_path(root, path) for path in paths}
    return {
        path: node for path, node in nodes.items() if isinstance(node, UnreadableLink) or getattr(node, "shape", None)
    }


def _get_link(node: Any, name: str) -> Any:
    return node.get(name, getlink=True) if name and hasattr(node, "keys") else None


def _resolve_path(group: Any, path: str, depth: int = 0) -> Any:
    """Return the group, dataset or `UnreadableLink` at `path`, or None if there is none."""
    import h5py

    node = group.file if path.startswith("/") else group
    components = [component for component in path.split("/") if component not in ("", ".")]
    for index, component in enumerate(components):
        link = _get_link(node, component)
        if isinstance(link, h5py.ExternalLink):
            target = posixpath.join(link.path, *components[index + 1 :])
            return UnreadableLink(f"is an external link to {target} in {link.filename}. Give that file instead")
        if isinstance(link, h5py.SoftLink):
            node = _resolve_path(node, link.path, depth + 1) if depth < _MAX_LINK_DEPTH else None
            if node is None:
                return UnreadableLink(f"is a soft link to {link.path}, which does not exist. Name another array")
        else:
            node = None if link is None else node[component]
        if node is None or isinstance(node, UnreadableLink):
            break
    return node
