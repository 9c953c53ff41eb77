"""Lets a search look ahead in a Gymnasium environment, on copies that leave the real episode alone.

`simulator` steps the copies, `snapshots` makes them, and `generators` keeps their random numbers apart from
the real ones. `copy_check` and `hidden_state` refuse an environment in which search would be wrong.
"""
