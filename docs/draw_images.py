"""Redraw the manual's images: python docs/draw_images.py

An image that follows a Python block, or its output, is the chart that the block drew last.
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
CODE = r"```python\n(.*?)```"
OUTPUT = r"(?:\s*```text\n.*?```)?"
IMAGE = r"(?:\s*!\[[^]]*\]\((.*?)\))?"
BLOCK = re.compile(CODE + OUTPUT + IMAGE, re.DOTALL)

for page in (ROOT / "README.md", ROOT / "docs/study.md"):
    names = {}
    for code, image in BLOCK.findall(page.read_text(encoding="utf-8")):
        exec(code, names)
        if image:
            plt.savefig(page.parent / image, dpi=90, metadata={"Software": None})
        plt.close("all")
