-- Times are microseconds since 1970, UTC. Tasks are counted by position, from 0.

CREATE TABLE meta (
    key TEXT PRIMARY KEY,
    value ANY
) STRICT, WITHOUT ROWID;

-- All that scheduling and listing need. What is large or rarely read is in `specs`.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    owner INTEGER NOT NULL,
    fingerprint INTEGER NOT NULL,
    submitted_at INTEGER NOT NULL,
    queue INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    cpus INTEGER NOT NULL,
    -- JSON: memory, GPUs and whatever else it books.
    extras TEXT,
    time_limit_micros INTEGER,
    start_at INTEGER,
    retries INTEGER NOT NULL,
    at_once INTEGER,
    state TEXT NOT NULL,
    reason TEXT,
    paused INTEGER NOT NULL,
    held INTEGER NOT NULL,
    queued INTEGER NOT NULL,
    running INTEGER NOT NULL,
    suspended INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    cancelled INTEGER NOT NULL,
    started_at INTEGER,
    ended_at INTEGER,
    exit_code INTEGER,
    signal INTEGER,
    end_reason TEXT,
    is_array INTEGER NOT NULL,
    name BLOB NOT NULL,
    summary TEXT NOT NULL
) STRICT;

-- Finds the unfinished jobs, the latest finished, and those old enough to prune.
CREATE INDEX jobs_by_end ON jobs (ended_at);

CREATE TABLE specs (
    job INTEGER PRIMARY KEY,
    submission_key TEXT UNIQUE,
    spec TEXT NOT NULL,
    environment INTEGER NOT NULL,
    script INTEGER
) STRICT;

-- Environments and scripts, once for each owner and content.
CREATE TABLE blobs (
    id INTEGER PRIMARY KEY,
    owner INTEGER NOT NULL,
    hash BLOB NOT NULL,
    content BLOB NOT NULL,
    UNIQUE (owner, hash)
) STRICT;

-- The lines of an --each-line job, several to a row.
CREATE TABLE lines (
    job INTEGER NOT NULL,
    last INTEGER NOT NULL,
    first INTEGER NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (job, last)
) STRICT;

-- Unfinished tasks.
CREATE TABLE spans (
    job INTEGER NOT NULL,
    last INTEGER NOT NULL,
    first INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    place TEXT NOT NULL,
    shepherd INTEGER,
    since INTEGER,
    PRIMARY KEY (job, last)
) STRICT, WITHOUT ROWID;

-- What each shepherd books whenever it holds a task, as JSON.
CREATE TABLE bookings (
    shepherd INTEGER PRIMARY KEY,
    allocation TEXT NOT NULL
) STRICT;

-- Finished attempts.
CREATE TABLE endings (
    job INTEGER NOT NULL,
    last INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    first INTEGER NOT NULL,
    superseded INTEGER NOT NULL,
    state TEXT NOT NULL,
    exit_code INTEGER,
    signal INTEGER,
    reason TEXT,
    ended_from TEXT NOT NULL,
    started_at INTEGER,
    ended_at INTEGER NOT NULL,
    wall_micros INTEGER,
    cpu_micros INTEGER,
    peak_memory_bytes INTEGER,
    stdout_bytes INTEGER,
    stderr_bytes INTEGER,
    failed_step TEXT,
    errno INTEGER,
    PRIMARY KEY (job, last, attempt)
) STRICT, WITHOUT ROWID;

-- `on_task` is -1 for a whole job.
CREATE TABLE dependencies (
    job INTEGER NOT NULL,
    on_job INTEGER NOT NULL,
    on_task INTEGER NOT NULL,
    condition TEXT NOT NULL,
    met INTEGER NOT NULL,
    PRIMARY KEY (job, on_job, on_task, condition)
) STRICT, WITHOUT ROWID;

CREATE INDEX unmet_dependencies ON dependencies (on_job) WHERE NOT met;

-- What people did to a job. Starts and ends are in `endings`.
CREATE TABLE events (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    at INTEGER NOT NULL,
    kind TEXT NOT NULL,
    first INTEGER,
    last INTEGER,
    PRIMARY KEY (job, number)
) STRICT, WITHOUT ROWID;
