"""The stages of `datakit clean`, which reads its sources twice.

Both readings run `screening`: the filters, `contamination` and e-mail addresses. The first reading, in `duplicates`,
finds the duplicates. The second, in `writing`, writes the documents that are left.
"""
