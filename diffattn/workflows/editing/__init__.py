"""Prompt-to-Prompt, Dynamic Prompt Learning, and the processors that they attach.

All work within one generation, in which the first half of the outputs follows the source prompt and
the second half follows the target.
"""
