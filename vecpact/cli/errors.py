"""Exit statuses, and the one handler that turns a user error into a message and an exit status."""

import errno
import os
from enum import IntEnum
from typing import override

import click

from vecpact.cli.flags import format_flag
from vecpact.cli.output import escape_unprintable, log_to_stderr
from vecpact.contract.errors import ContractMismatch, InvalidVector, ParityError, Refused, VecpactError
from vecpact.contract.parameters import use_parameter_formatter
from vecpact.contract.redaction import redact_secrets


class ExitStatus(IntEnum):
    """The statuses with which a command fails. Click itself exits with 2 after a usage error."""

    FAILED = 1
    REFUSED = 3


_REFUSAL_ERRORS = (ContractMismatch, InvalidVector, ParityError, Refused)


class ErrorHandlingGroup(click.Group):
    """A command group that prints user errors without a traceback, and with flags in place of Python parameters."""

    @override
    def invoke(self, ctx: click.Context) -> object:
        try:
            with log_to_stderr(), use_parameter_formatter(format_flag):
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message, as a pipe into `head` expects
        except KeyboardInterrupt:
            click.echo("\ninterrupted. Completed work is saved; run the command again to resume.", err=True)
            # All resources are closed by this point, and a normal exit would wait for the model's threads.
            os._exit(ExitStatus.FAILED)
        except (VecpactError, OSError) as error:
            click.echo(_format_error(error), err=True)
            ctx.exit(ExitStatus.REFUSED if isinstance(error, _REFUSAL_ERRORS) else ExitStatus.FAILED)


def _format_error(error: VecpactError | OSError) -> str:
    message = f"error: {error}"
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        message += ". Free some disk space, then run the command again."
    return escape_unprintable(redact_secrets(message))
