import runpy
from pathlib import Path


def test_the_example_pass_changes_the_result(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_pass.py"), run_name="__main__")
    assert capsys.readouterr().out == "without the pass: inf\nwith the pass: 65504.0\n"
