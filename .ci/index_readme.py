"""The README as a package index shows it. A relative link leads nowhere there, so each is rewritten.

With a `Source` under [project.urls], links and pictures point into that repository. With none, a link
becomes its text and its path in the source archive, and a picture its caption.
"""

import re
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface


def for_an_index(text, source):
    def rewritten(link):
        mark, label, path = link.groups()
        if source:
            return f"{mark}[{label}]({source.rstrip('/')}/{'raw' if mark else 'blob'}/main/{path})"
        return label if path in label else f"{label} (`{path.partition('#')[0]}`)"

    return re.sub(r"(!?)\[([^]]*)\]\((?!https://)([^)]+)\)", rewritten, text)


class Readme(MetadataHookInterface):
    def update(self, metadata):
        text = (Path(self.root) / "README.md").read_text(encoding="utf-8")
        text = for_an_index(text, metadata.get("urls", {}).get("Source"))
        metadata["readme"] = {"content-type": "text/markdown", "text": text}
