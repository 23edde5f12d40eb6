"""The attributes of the `schedule` dialect verify, and stored IR with plain attributes reads as the same."""

import pytest

from warploom.dialects.reader import parse
from warploom.dialects.schedule import Schedule
from warploom.dialects.writer import write
from warploom.errors import CompileError
from warploom.tools.reference import is_example, own_docstring

KERNEL = """
func.func @f(%a: !tile.view<64x64xf16>, %more: i1) {{
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  host.launch "k" blocks %c2 warps 4 cluster {cluster} attributes {{{launch}}} {{
    %s = tile.alloc "s" managed : !tile.shared<64x64xf16, panels 128 along 1>
    scf.for %i = %c0 to %c2 step %c2 {{
      tile.fetch %a[%c0, %c0] axes [0, 1] into %s {{{copy}}}
      %x = tile.matmul %s, %s : !tile.reg<64x64xf32> {{{matmul}}}
    }} {{{loop}}}
    %y = tile.matmul %s, %s : !tile.reg<64x64xf32> {{{last_matmul}}}
    scf.while () : () -> () {{
      scf.condition(%more)
    }} do {{
      scf.yield
    }} attributes {{{spin}}}
  }}
  func.return
}}
"""


def printed(cluster=2, **attributes):
    places = dict.fromkeys(("launch", "copy", "matmul", "last_matmul", "loop", "spin"), "")
    return write(parse(KERNEL.format(cluster=cluster, **places | attributes), "k.mlir"))


@pytest.mark.parametrize(
    ("place", "plain", "typed"),
    [
        ("launch", "managed, split = #tile<number 4096>", "launch<managed, split_axis = 4096>"),
        ("launch", "managed, claims, teams", "launch<dynamic_tiles, managed, ping_pong>"),
        ("launch", "offloaded, paired", "launch<mma_role, paired>"),
        ("loop", "independent", "loop<work_tiles>"),
        ("loop", "turns", "loop<ping_pong>"),
        ("spin", "independent", "loop<work_tiles>"),
        ("copy", 'paired, channel = "r", depth = #tile<number 4>', 'copy<channel = "r", paired, stages = 4>'),
        ("matmul", "late", "overlap<pipelined>"),
        ("matmul", "lingers", "overlap<in_flight>"),
    ],
)
def test_plain_attributes_read_as_typed_ones(place, plain, typed):
    text = printed(**{place: plain})
    assert f"{{schedule = #schedule.{typed}}}" in text
    assert text == printed(**{place: f"schedule = #schedule.{typed}"})


def test_an_attribute_of_the_same_name_on_another_op_is_left_alone():
    assert "} {late}" in printed(loop="late")


@pytest.mark.parametrize(
    ("place", "attribute", "complaint"),
    [
        ("launch", "schedule = #schedule.launch<fast>", "no parameter `fast`; choose from managed"),
        ("launch", "schedule = #schedule.launch<managed = 1>", "`managed` of .* takes no value"),
        ("launch", "schedule = #schedule.launch<split_axis>", "takes a positive whole number"),
        ("launch", "schedule = #schedule.launch<split_axis = 0>", "takes a positive whole number"),
        ("launch", "schedule = #schedule.launch<managed, managed>", "`managed` is given twice"),
        ("launch", "plan = #schedule.launch<managed>", "under the key `schedule`"),
        ("launch", 'split = "all"', "takes a positive whole number"),
        ("loop", "schedule = #schedule.loop<spins>", "belongs on scf.while"),
        ("copy", "schedule = #schedule.copy<stages = 2>", "give both or neither"),
        ("matmul", "schedule = #schedule.overlap<pipelined, in_flight>", "choose one"),
        ("last_matmul", "schedule = #schedule.overlap<pipelined>", "directly in an scf.for"),
    ],
)
def test_a_wrong_attribute_is_refused_at_its_line(place, attribute, complaint):
    with pytest.raises(CompileError, match=rf"k\.mlir:\d+.*{complaint}"):
        printed(**{place: attribute})


def test_work_is_shared_only_within_a_cluster():
    with pytest.raises(CompileError, match="give it a cluster"):
        printed(cluster=1, launch="schedule = #schedule.launch<paired>")


@pytest.mark.parametrize("kind", list(Schedule.attributes))
def test_each_example_verifies_and_prints_as_written(kind):
    (example,) = (x.strip() for x in own_docstring(kind).split("\n\n") if is_example(x))
    place = kind.name.removeprefix("schedule.").replace("overlap", "matmul")
    assert example in printed(**{place: f"schedule = {example}"})
