"""The `vecpact` command group.

Each command imports the library inside its body, so that `--help` loads no heavy dependency.
"""

import atexit
import gc
import sys
import threading

import click
from tqdm import tqdm

from vecpact.cli.errors import ErrorHandlingGroup
from vecpact.cli.index import delete, ingest, search
from vecpact.cli.inspection import diff, doctor, evaluate, info, verify
from vecpact.cli.maintenance import adopt, audit, certify, copy, unlock
from vecpact.cli.migration import migrate
from vecpact.cli.model import embed, engine, export
from vecpact.cli.serving import proxy, serve, triton
from vecpact.cli.tuning import prep, sdg, train, tune

_COMMANDS = (
    adopt,
    audit,
    certify,
    copy,
    delete,
    diff,
    doctor,
    embed,
    engine,
    evaluate,
    export,
    info,
    ingest,
    migrate,
    prep,
    proxy,
    sdg,
    search,
    serve,
    train,
    triton,
    tune,
    unlock,
    verify,
)


@click.group(
    cls=ErrorHandlingGroup,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="vecpact")
def main() -> None:
    """Export embedding models, and keep a Qdrant index consistent with them.

    A contract identifies everything that determines a vector: the model, its preprocessing and prompts, the runtime,
    the dtype, the dimension and the normalization. An index stores one contract and refuses vectors of any other.

    MODEL is a Hugging Face Hub id, a checkpoint directory, a bundle (the output of `vecpact export`), or an endpoint
    URL: http(s)://HOST/v1 or triton+grpc://HOST:PORT/NAME.

    INDEX is a directory, or a collection on a Qdrant server: http(s)://HOST:6333/NAME.

    The exit status is 0 on success, 1 on failure, 2 after a usage error, and 3 if a contract, vector, parity or quality
    check refused the operation.
    """
    # tqdm's default lock is a multiprocessing semaphore, whose tracker process prints a warning after Ctrl-C.
    tqdm.set_lock(threading.RLock())
    atexit.register(_skip_final_garbage_collection)


def _skip_final_garbage_collection() -> None:
    """Exclude all objects from the collection at exit, which otherwise takes a tenth of the time of a search."""
    if "torch" not in sys.modules:  # torch's compiler reports every object that is not collected as a leak
        gc.freeze()
