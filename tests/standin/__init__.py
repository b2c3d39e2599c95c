"""A torch device that computes on the CPU and keeps an accelerator's rules, so that device faults show without a GPU.

Importing `device` changes torch for good, so the `check_*.py` here run in processes of their own, by `test_standin.py`.
"""
