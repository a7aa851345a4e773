"""Our own pages in headless Chromium, from files."""

import html
import json
import os
import shutil
import subprocess

import pytest
from bs4 import BeautifulSoup

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


def on_a_phone(pages, script, folder, width=390):
    """Each page is a frame of that width. The script leaves JSON as the text of their parent."""
    frame = '<iframe width="{}" height="800" srcdoc="{}"></iframe>'
    frames = "".join(frame.format(width, html.escape(page)) for page in pages)
    (harness := folder / "phone.html").write_text(
        f'<meta charset="utf-8"><script>{script}</script>{frames}', encoding="utf-8"
    )
    command = ["chromium", "--headless", "--disable-gpu", "--no-first-run", "--hide-scrollbars"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += [f"--user-data-dir={folder / 'user'}", "--dump-dom", harness.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return json.loads(BeautifulSoup(done.stdout, "html.parser").body.text)
