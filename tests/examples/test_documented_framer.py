"""The framer in docs/framers.md works as the page says."""

import re

from support.examples import EXAMPLES
from support.framer_models import bytewise, outcome


def test_the_page_s_framer_resynchronises():
    page = (EXAMPLES.parent / "docs/framers.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    framer = names["Summed"]()
    stream = b"~\x01a?" + framer.encode(b"~~") + b"noise" + framer.encode(b"")
    assert outcome(framer, bytewise(stream)) == ([b"~~", b""], 0)
