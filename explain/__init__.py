"""Explains a program's performance without a GPU.

A *subject* (`subject.py`) is a program together with the shapes of one call. Analysing it gives a *report*
(`report.py`), which has three forms: a summary for a terminal, plain data for JSON, and an HTML page.

| Module | Holds |
| --- | --- |
| `overview`, `kernels` | the report on a program, and on each of its launches |
| `sampled_simulation`, `probes`, `instructions` | running a few blocks' PTX, and counting what it does |
| `traffic`, `banks`, `timeline`, `resources` | a launch's accesses, its waits, and its registers |
| `prediction`, `floor`, `arithmetic` | the time that follows from those, and the least that it could be |
| `choices` | what the compiler chose, and why |
| `page`, `charts`, `layouts`, `listings`, `markup` | the HTML page |
| `profiling` | the real timeline, from clocks in the kernels |
| `machines` | models of other kinds of accelerator |
"""
