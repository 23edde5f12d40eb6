"""The report on a program for its own GPU."""

from .arithmetic import program_flops
from .markup import element, quantity
from .report import Report
from .subject import Subject


def explain(subject: Subject) -> Report:
    data = {"program": subject.name, "arch": subject.target.name, "flops": program_flops(subject)}
    summary = f"{subject.name}: {quantity(data['flops'], 'FLOP')}"
    return Report(subject.name, summary, data, lambda: [element("p", summary)])
