-- The exit code after which a task is queued again, plus 256 if it also is after a loss.
ALTER TABLE jobs ADD requeue_on INTEGER NOT NULL DEFAULT 0;

-- As the jobs themselves report them, in JSON. Each counts as 512 bytes that are kept for the owner.
CREATE TABLE steps (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    number INTEGER NOT NULL,
    step TEXT NOT NULL,
    PRIMARY KEY (job, position, attempt, number)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER step_kept AFTER INSERT ON steps BEGIN
    INSERT INTO keeping VALUES (NULL, new.job, 512);
END;
CREATE TRIGGER step_gone AFTER DELETE ON steps BEGIN
    INSERT INTO keeping VALUES (NULL, old.job, -512);
END;

-- The shepherds of what runs across this upgrade cannot be asked to send signals.
INSERT INTO meta SELECT 'signals_since', CAST(unixepoch('subsec') * 1e6 AS INTEGER)
WHERE EXISTS (SELECT 1 FROM spans WHERE shepherd IS NOT NULL);
