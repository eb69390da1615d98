"""python -m generator MODEL.json DIRECTORY: write the model's headers there."""

import sys
from pathlib import Path

from .model import Unsupported, load
from .pipeline import generate

description, directory = map(Path, sys.argv[1:])
try:
    headers = generate(load(description))
except Unsupported as error:
    sys.exit(f"{description}: {error}")
directory.mkdir(parents=True, exist_ok=True)
for name, text in headers.items():
    (directory / name).write_text(text)
