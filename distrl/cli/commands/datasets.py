"""`distrl to-minari`."""

from typing import Annotated

import typer


def to_minari(
    recording: Annotated[
        str, typer.Argument(metavar="RECORDING", help="A recording, or a run that has one.")
    ],
    dataset_id: Annotated[str, typer.Argument(metavar="NAME-vN", help="The id of the new dataset.")],
    skip_unfinished: Annotated[
        bool, typer.Option("--skip-unfinished", help="Leave out the episodes that had not ended.")
    ] = False,
) -> None:
    """Write a recording as a Minari dataset, under MINARI_DATASETS_PATH."""
    from distrl.core.imports import require_extra

    require_extra("distrl to-minari", "minari", ["minari", "h5py"], "'minari[hdf5]'")
    from distrl.datasets.minari_writer import write_minari

    written = write_minari(recording, dataset_id, skip_unfinished)
    print(f"Wrote {written.directory}: {written.episodes:,} episodes, {written.steps:,} steps.")
    if written.unfinished:
        fate = "are left out" if skip_unfinished else "are truncated before their last step"
        print(f"{written.unfinished:,} recorded episodes had not ended, and {fate}.")
