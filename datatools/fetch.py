"""Downloads Spider and installs it in the cache, whole or not at all.

An interrupted download resumes on the next run. A download over 2 GB is refused. So is a zip that
unpacks to over 8 GB or 100,000 files, or that holds a symbolic link or a path outside its folder.
"""

import hashlib
import logging
import re
import shutil
import stat
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path, PureWindowsPath

import httpx
from filelock import FileLock, Timeout

from sql_env.errors import DataError, UsageError
from sql_env.server.files import cache_folder, spider_folder
from sql_env.server.tasks.layouts import find_published_files
from sql_env.server.tasks.split import Split

logger = logging.getLogger(__name__)

CREDIT = """\
Spider 1.0 is by Tao Yu et al.: "Spider: A Large-Scale Human-Labeled Dataset for Complex and
Cross-Domain Semantic Parsing and Text-to-SQL Task", EMNLP 2018. https://yale-lily.github.io/spider
Licence: CC BY-SA 4.0, https://creativecommons.org/licenses/by-sa/4.0/
Its README.txt lists the further works to cite for spider-others."""

SOURCES = (
    "https://drive.usercontent.google.com/download"
    "?id=1403EGqzIDoHMdQF4c9Bkyl7dZLZ5Wt6J&export=download&confirm=t",
    # The official link has download quotas. This is a third party's copy, held to the same hash.
    "https://huggingface.co/datasets/HAL-9001/spider-databases/resolve/"
    "4a01bbac6520cd35b216db9e1724e5e1ada60aa4/spider_data.zip",
)
SHA256 = "00636695dabed6b5f4b8328a16b13e069a2f16591d5efcce57660669c85b121b"
MAX_ZIP_BYTES = 2 * 10**9
MAX_UNPACKED_BYTES = 8 * 10**9

_PAUSES = (0.0, 0.5, 2.0)
"""Seconds before each attempt. One that gains bytes starts the count again."""
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT = httpx.Timeout(60, connect=10)
_ssl_context = cache(httpx.create_ssl_context)  # Certificates are slow to load.

_MAX_FILES = 100_000
_LITTER = ("__MACOSX", ".DS_Store")
# zipfile raises RuntimeError for a password, and its subclass for an unknown compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

OnProgress = Callable[[str, int, int | None], None]
"""A callback that gets the stage, the bytes done, and the bytes in all if that is known."""

OnBytes = Callable[[int, int | None], None]
"""A callback that gets the bytes done, and the bytes in all if that is known."""


class _Interrupted(Exception):
    """A download failed in a way that another attempt may not."""


def fetch_spider(
    source: str | None = None,
    *,
    sha256: str | None = None,
    force: bool = False,
    on_progress: OnProgress = lambda stage, done, total: None,
) -> bool:
    """Install Spider from a zip's path or URL, or else from its usual hosts.

    Returns False if it was installed already. A download from the usual hosts must have the
    release's hash. A `source` must have `sha256`, if that is given.
    """
    if sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise UsageError("--sha256 takes 64 hexadecimal digits")
    expected = sha256.lower() if sha256 else SHA256 if source is None else None
    cache_folder().mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(cache_folder() / "spider.lock", timeout=0):
            if not force and spider_folder().is_dir() and any(spider_folder().iterdir()):
                return False
            if source is None or source.lower().startswith(("http://", "https://")):
                _install_from_urls((source,) if source else SOURCES, expected, on_progress)
            else:
                _install_from_file(Path(source).expanduser(), expected, on_progress)
            return True
    except Timeout:
        raise UsageError(f"Another process is fetching Spider into {cache_folder()}") from None


def _install_from_file(archive: Path, expected: str | None, on_progress: OnProgress) -> None:
    if archive.is_dir():
        raise UsageError(f"{archive} is a folder. An unpacked Spider needs only --data {archive}")
    try:
        _install(archive, expected, on_progress)
    except DataError as error:
        raise DataError(f"{archive} cannot be used: {error}") from error


def _install_from_urls(urls: Sequence[str], expected: str | None, on_progress: OnProgress) -> None:
    # Named for its content, so that one host can finish what another began.
    identity = expected or hashlib.sha256(urls[0].encode()).hexdigest()
    part = cache_folder() / f"spider-{identity[:16]}.zip.part"
    failures = []
    for url in urls:
        try:
            _install_from_url(url, part, expected, on_progress)
        except DataError as error:
            failures.append(str(error).rstrip("."))
        else:
            part.unlink()
            return
    advice = (
        "Run the command again to resume"
        if _size(part)
        else "You can get the zip from https://yale-lily.github.io/spider and pass it with --from"
    )
    raise DataError(f"Spider could not be fetched. {'. '.join(failures)}. {advice}")


def _install_from_url(url: str, part: Path, expected: str | None, on_progress: OnProgress) -> None:
    resumed = part.exists()
    _download(url, part, partial(on_progress, "Downloading"))
    try:
        _install(part, expected, on_progress)
    except DataError as error:
        part.unlink()
        if not resumed:
            raise DataError(f"{_shown(url)}: {error}") from error
        _install_from_url(url, part, expected, on_progress)  # The resumed part may be bad.


def _install(archive: Path, expected: str | None, on_progress: OnProgress) -> None:
    with archive.open("rb") as file:
        actual = hashlib.file_digest(file, "sha256").hexdigest()
    if expected and actual != expected:
        raise DataError(f"its SHA-256 is {actual}, but should be {expected}")

    work = cache_folder() / "spider.unpacking"
    shutil.rmtree(work, ignore_errors=True)  # A killed process may have left it.
    new, old = work / "new", work / "old"
    new.mkdir(parents=True)
    try:
        _unpack(archive, new, partial(on_progress, "Unpacking"))
        root = _checked_root(new)
        if spider_folder().exists():
            spider_folder().rename(old)
        root.rename(spider_folder())
    finally:
        if old.exists() and not spider_folder().exists():
            old.rename(spider_folder())
        shutil.rmtree(work, ignore_errors=True)
    if not expected and actual != SHA256:
        logger.warning("This zip differs from the official release. Its SHA-256 is %s", actual)


def _checked_root(folder: Path) -> Path:
    """Find Spider in what was unpacked, and prove that it loads."""
    files = find_published_files(folder)
    usable = {file.split: file.path.parent for file in files if Split(file).databases}
    root = usable.get("spider-dev")
    if root is None or usable.get("spider-train") != root:
        raise DataError("it does not hold Spider: train_spider.json and dev.json beside database/")
    return root


def _download(url: str, part: Path, on_bytes: OnBytes) -> None:
    """Complete the file at `part`. After a DataError it keeps whatever arrived."""
    furthest, failures = _size(part), 0
    while True:
        time.sleep(_PAUSES[failures])
        try:
            return _attempt(url, part, on_bytes)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
            raise DataError(f"{_shown(url)}: {error}") from None
        except (httpx.RequestError, _Interrupted) as error:
            failures = 0 if _size(part) > furthest else failures + 1
            furthest = max(furthest, _size(part))
            if failures == len(_PAUSES):
                raise DataError(f"{_shown(url)}: {str(error) or type(error).__name__}") from None


def _shown(url: str) -> str:
    """Return a URL less its credentials and its query, which may be a signature."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def _attempt(url: str, part: Path, on_bytes: OnBytes) -> None:
    have = _size(part)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with httpx.stream(
        "GET", url, headers=headers, timeout=_TIMEOUT, verify=_ssl_context(), follow_redirects=True
    ) as reply:
        content_range = reply.headers.get("Content-Range", "")
        if reply.status_code == 416 and content_range == f"bytes */{have}":
            return
        resumed = reply.status_code == 206
        if reply.status_code == 416 or (resumed and not content_range.startswith(f"bytes {have}-")):
            part.unlink(missing_ok=True)
            raise _Interrupted("the server cannot resume this download")
        _check_reply(url, reply)

        done = have if resumed else 0
        length = reply.headers.get("Content-Length", "")
        total = done + int(length) if length.isdigit() else None
        too_large = f"{_shown(url)}: the file is over the limit of {MAX_ZIP_BYTES:,} bytes"
        if total and total > MAX_ZIP_BYTES:
            raise DataError(too_large)
        with part.open("ab" if resumed else "wb") as file:
            for chunk in reply.iter_bytes():
                done += file.write(chunk)
                if done > MAX_ZIP_BYTES:
                    file.truncate(0)
                    raise DataError(too_large)
                on_bytes(done, total)


def _check_reply(url: str, reply: httpx.Response) -> None:
    status = f"HTTP {reply.status_code} {reply.reason_phrase}"
    if reply.status_code in _TEMPORARY_STATUSES:
        raise _Interrupted(status)
    if not reply.is_success:
        raise DataError(f"{_shown(url)}: {status}")
    if reply.headers.get("Content-Type", "").startswith("text/html"):
        raise DataError(
            f"{_shown(url)}: it sent a web page, not the file. It may want a login, "
            "or be over its download quota"
        )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _unpack(archive: Path, folder: Path, on_bytes: OnBytes) -> None:
    """Unpack into an empty folder. The archive's listing is checked before anything is written."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = _members(zipped)
            # zipfile never yields more than a member's stated size, so the listing cannot lie.
            total = sum(member.file_size for member in members.values())
            _check_room(total, folder)
            done = 0
            for parts, member in members.items():
                target = folder.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with zipped.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                done += member.file_size
                on_bytes(done, total)
    except _DAMAGE as error:
        raise DataError(f"it is not a zip archive, or is damaged ({error})") from error


def _members(zipped: zipfile.ZipFile) -> dict[tuple[str, ...], zipfile.ZipInfo]:
    if len(zipped.infolist()) > _MAX_FILES:
        raise DataError(f"it holds more than {_MAX_FILES:,} files")
    members = {}
    for member in zipped.infolist():
        path = PureWindowsPath(member.filename)  # The stricter reading: either slash, and drives.
        if path.anchor or any(part == ".." or ":" in part for part in path.parts):
            raise DataError(f"its entry {member.filename!r} points outside the folder")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise DataError(f"its entry {member.filename!r} is a symbolic link")
        is_litter = any(part in _LITTER or part.startswith("._") for part in path.parts)
        if path.parts and not is_litter and not member.filename.endswith(("/", "\\")):
            members[path.parts] = member
    return members


def _check_room(total: int, folder: Path) -> None:
    if total > MAX_UNPACKED_BYTES:
        raise DataError(f"it unpacks to {total:,} bytes, over the limit of {MAX_UNPACKED_BYTES:,}")
    free = shutil.disk_usage(folder).free
    if total > free:
        # Not a DataError: the archive is sound, and worth keeping.
        raise OSError(
            f"Unpacking needs {total // 10**6:,} MB, but {folder.parent} has {free // 10**6:,} MB "
            "free. Make room, or set SQL_ENV_CACHE to another folder"
        )
