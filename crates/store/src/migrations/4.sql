-- The exit code after which a task is queued again, plus 256 if it also is after a loss.
ALTER TABLE jobs ADD requeue_on INTEGER NOT NULL DEFAULT 0;

-- As the jobs themselves report them, in JSON.
CREATE TABLE steps (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    number INTEGER NOT NULL,
    step TEXT NOT NULL,
    PRIMARY KEY (job, position, attempt, number)
) STRICT, WITHOUT ROWID;

-- The shepherds of what runs across this upgrade cannot be asked to send signals.
INSERT INTO meta SELECT 'signals_since', CAST(unixepoch('subsec') * 1e6 AS INTEGER)
WHERE EXISTS (SELECT 1 FROM spans WHERE shepherd IS NOT NULL);
