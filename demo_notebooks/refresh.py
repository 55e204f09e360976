"""Run the notebooks and save their outputs: `make notebooks`.

A cell's metadata may list, under "shows", text that its output must hold. The tests check those claims.
"""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for path in map(Path, sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb"))):
    book = nbformat.read(path, as_version=4)
    NotebookClient(book, timeout=600, record_timing=False).execute()
    # Tracebacks name files inside the environment, which is nobody else's business.
    text = re.sub(r"(?<=m)[~/][^\"\\ ]*/site-packages/", "", nbformat.writes(book))
    path.write_text(text + "\n")
    print(path.name)
