ALTER TABLE jobs ADD owner_group INTEGER NOT NULL DEFAULT 0;
-- Bits: when its owner is mailed, and whether it has a command for its end.
ALTER TABLE jobs ADD notify INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD locked INTEGER NOT NULL DEFAULT 0;

ALTER TABLE events ADD detail TEXT;

-- Jobs that no destination of their pipe has taken yet.
CREATE TABLE unrouted (
    job INTEGER PRIMARY KEY,
    since INTEGER NOT NULL
) STRICT;

-- Mail to send and commands to run, in order.
CREATE TABLE notices (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    job INTEGER NOT NULL,
    channel TEXT NOT NULL,
    state TEXT NOT NULL
) STRICT;

CREATE INDEX notices_by_job ON notices (job);

-- How much is kept for each user. The triggers leave out short commands, which nearly all are,
-- so that a plain job costs no further write.
CREATE TABLE kept (
    owner INTEGER PRIMARY KEY,
    bytes INTEGER NOT NULL
) STRICT;

CREATE VIEW keeping (owner, job, bytes) AS SELECT NULL, NULL, NULL;

CREATE TRIGGER keep INSTEAD OF INSERT ON keeping BEGIN
    INSERT INTO kept VALUES (coalesce(new.owner, (SELECT owner FROM jobs WHERE id = new.job), 0), new.bytes)
    ON CONFLICT DO UPDATE SET bytes = max(0, min(bytes + excluded.bytes, 1 << 62));
END;

INSERT INTO keeping
SELECT NULL, job, min(stdout_bytes + stderr_bytes, 1 << 49) FROM endings WHERE stdout_bytes + stderr_bytes > 0
UNION ALL SELECT owner, NULL, length(content) FROM blobs
UNION ALL SELECT NULL, job, length(content) FROM lines
UNION ALL SELECT NULL, job, length(spec) FROM specs WHERE length(spec) > 4096;

CREATE TRIGGER output_kept AFTER INSERT ON endings WHEN new.stdout_bytes + new.stderr_bytes > 0 BEGIN
    INSERT INTO keeping VALUES (NULL, new.job, new.stdout_bytes + new.stderr_bytes);
END;
CREATE TRIGGER output_gone AFTER DELETE ON endings WHEN old.stdout_bytes + old.stderr_bytes > 0 BEGIN
    INSERT INTO keeping VALUES (NULL, old.job, -min(old.stdout_bytes + old.stderr_bytes, 1 << 49));
END;
CREATE TRIGGER blob_kept AFTER INSERT ON blobs BEGIN
    INSERT INTO keeping VALUES (new.owner, NULL, length(new.content));
END;
CREATE TRIGGER blob_gone AFTER DELETE ON blobs BEGIN
    INSERT INTO keeping VALUES (old.owner, NULL, -length(old.content));
END;
CREATE TRIGGER lines_kept AFTER INSERT ON lines BEGIN
    INSERT INTO keeping VALUES (NULL, new.job, length(new.content));
END;
CREATE TRIGGER lines_gone AFTER DELETE ON lines BEGIN
    INSERT INTO keeping VALUES (NULL, old.job, -length(old.content));
END;
CREATE TRIGGER spec_kept AFTER INSERT ON specs WHEN length(new.spec) > 4096 BEGIN
    INSERT INTO keeping VALUES (NULL, new.job, length(new.spec));
END;
CREATE TRIGGER spec_changed AFTER UPDATE ON specs WHEN max(length(old.spec), length(new.spec)) > 4096 BEGIN
    INSERT INTO keeping VALUES (NULL, new.job, iif(length(new.spec) > 4096, length(new.spec), 0)
                                             - iif(length(old.spec) > 4096, length(old.spec), 0));
END;
CREATE TRIGGER spec_gone AFTER DELETE ON specs WHEN length(old.spec) > 4096 BEGIN
    INSERT INTO keeping VALUES (NULL, old.job, -length(old.spec));
END;
