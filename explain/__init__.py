"""Explains a program's performance without a GPU.

A *subject* (`subject.py`) is a program together with the shapes of one call. Analysing it gives a *report*
(`report.py`), which has three forms: a summary for a terminal, plain data for JSON, and an HTML page.
"""
