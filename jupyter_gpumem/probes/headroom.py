"""Room for ourselves under a limit on address space. It loads before that room is made, so it must stay tiny."""

import sys

_LOADING_BYTES = 32 * 2**20


class RoomToLoad:
    """While entered, a soft RLIMIT_AS that is all but used up is higher by what loading takes."""

    def __enter__(self) -> None:
        self._limits: tuple[int, int] | None = None
        if sys.platform == "linux":
            import resource

            soft, hard = resource.getrlimit(resource.RLIMIT_AS)
            if soft != hard and not has_room(_LOADING_BYTES):
                self._limits, wanted = (soft, hard), soft + _LOADING_BYTES
                resource.setrlimit(resource.RLIMIT_AS, (wanted if hard < 0 else min(hard, wanted), hard))

    def __exit__(self, *error: object) -> None:
        if sys.platform == "linux" and self._limits:
            import resource

            resource.setrlimit(resource.RLIMIT_AS, self._limits)


def has_room(size_bytes: int) -> bool:
    try:
        import mmap

        mmap.mmap(-1, size_bytes).close()
    except (OSError, MemoryError, ImportError):
        return False
    return True
