import pytest

from warploom.dialects.reader import read
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph

from ...support import corpus


@pytest.mark.parametrize("name", corpus.NAMES)
def test_program_gives_its_reference_results_after_printing_and_parsing(name):
    text = write(read(corpus.path_of(name)))
    module = read(text)
    assert write(module) == text
    inputs = corpus.inputs_of(name)
    corpus.check(name, inputs, run_graph(module, inputs))


@pytest.mark.parametrize(
    "name", [name for name in corpus.NAMES if corpus.path_of(name).stat().st_size < 4000]
)
def test_generic_form_with_locations_reads_back_the_same(name):
    module = read(corpus.path_of(name))
    again = read(write(module, locations=True, generic=True))
    assert write(again, locations=True) == write(module, locations=True)
