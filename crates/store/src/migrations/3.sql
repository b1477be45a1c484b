-- Host 0 is this one.
ALTER TABLE jobs ADD host INTEGER NOT NULL DEFAULT 0;
ALTER TABLE endings ADD host INTEGER NOT NULL DEFAULT 0;

-- Tasks that a host has, or has been offered. Their spans name `lane` as their shepherd.
CREATE TABLE consignments (
    lane INTEGER PRIMARY KEY,
    host INTEGER NOT NULL,
    -- What it books: nothing if this is null, and JSON in `allocation` if that is more than CPUs.
    cpus INTEGER,
    allocation TEXT,
    stage TEXT NOT NULL,
    doubted INTEGER NOT NULL,
    unwanted INTEGER NOT NULL
) STRICT;

-- As each was last heard of.
CREATE TABLE hosts (
    host INTEGER PRIMARY KEY,
    incarnation INTEGER,
    capacity TEXT
) STRICT;

-- Consignments that this host has taken. Each has a row in `jobs`, with an id from 2^62.
CREATE TABLE guests (
    job INTEGER PRIMARY KEY,
    home INTEGER NOT NULL,
    lane INTEGER NOT NULL,
    origin INTEGER NOT NULL,
    next INTEGER NOT NULL,
    prompt INTEGER NOT NULL,
    copies_files INTEGER NOT NULL,
    closed INTEGER NOT NULL,
    settled INTEGER NOT NULL,
    remark TEXT,
    undelivered INTEGER NOT NULL,
    over_at INTEGER
) STRICT;

-- The highest consignment of each home that has been answered.
CREATE TABLE fences (
    home INTEGER PRIMARY KEY,
    lane INTEGER NOT NULL
) STRICT;

-- Tasks of guests whose output or files have yet to be taken home, in order.
CREATE TABLE parcels (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    since INTEGER NOT NULL,
    UNIQUE (job, position)
) STRICT;
