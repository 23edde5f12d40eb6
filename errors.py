"""The errors that warploom raises on purpose. Each message is a complete report."""


class WarploomError(Exception):
    """The base of all the errors below."""


class CompileError(WarploomError):
    """A program or an option was refused."""


class ArgumentError(WarploomError):
    """A call's arguments were refused, before anything ran."""


class DeviceError(WarploomError):
    """There is no usable GPU, or its driver refused a request."""


class CheckError(WarploomError):
    """A running program broke a rule: an assertion, a bound or a synchronisation protocol."""


class DeadlockError(CheckError):
    """Some warp waits for something that can never happen."""


class RaceError(CheckError):
    """Two conflicting accesses have no order between them."""
