"""What the browser would send a widget, for tests that need no browser."""

import re
from html import unescape


def click(widget, pick):
    [pane, *_] = [pane for pane in widget.views() if f'data-pick="{pick}"' in pane.html]
    pane._handle_custom_msg(pick, [])


def slide(widget, **values):
    widget.stages.state = widget.stages.state | {"values": widget.stages.state["values"] | values}


def text_of(html):
    """What a reader sees."""
    return unescape(re.sub(r"<style>.*?</style>|<.*?>", "", str(html), flags=re.DOTALL))
