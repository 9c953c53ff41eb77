"""`distrl capacity`: `request` makes the run's config, `rate` measures its policy, `plot` draws it."""
