"""The example notebook, in a real Jupyter kernel."""

from pathlib import Path

import nbclient
import nbformat


def test_the_example_notebook_runs_on_a_tiny_model(smolvlm_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDVCD_MODEL", str(smolvlm_folder))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tour = nbformat.read(Path(__file__).parents[2] / "examples/tour.ipynb", 4)
    nbclient.NotebookClient(tour, timeout=300).execute()
    outputs = [output for cell in tour.cells for output in cell.get("outputs", ())]
    image, *results = (each.data for each in outputs if each.output_type == "execute_result")
    assert "image/png" in image and len(results) == 4
    assert all("text/html" in each and len(each["text/plain"]) < 200 for each in results)
