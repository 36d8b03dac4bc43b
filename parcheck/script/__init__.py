"""Does an unedited script train the same on several ranks as on one?

`rank/` runs the script and records it. The rest runs in the command's own process, where
`verdict.py` hands the recorded steps, and the script at one rank as their reference, to `verify`.
"""
