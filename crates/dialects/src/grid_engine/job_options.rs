//! The options of `qsub` and `qalter`.

use crate::options::{Opt, Syntax, Table, acts, describes, refused};

pub(super) const QSUB: Table = Table(Syntax::LeadingWords, &[JOB, OF_SUBMISSION]);
pub(super) const QALTER: Table = Table(Syntax::MixedWords, &[JOB, OF_ALTERATION]);

const JOB: &[Opt] = &[
    acts("-N NAME", "a name to show and select by"),
    acts("-q QUEUE[@HOST],...", "the first of these that exists"),
    acts("-l NAME=VALUE,...", "h_rt, h_vmem, mem_free, slots, gpu, hostname, or a named resource"),
    acts("-hard", "the -l and -q that follow must be met, as is the default"),
    acts("-soft", "those that follow are only recorded"),
    acts("-pe NAME SLOTS", "that many CPUs, whatever the name"),
    acts("-o FILE", "standard output, with $JOB_ID, $JOB_NAME, $TASK_ID and $HOSTNAME filled in"),
    acts("-e FILE", "standard error"),
    acts("-i FILE", "standard input"),
    acts("-j y|n", "errors go with the output"),
    acts("-cwd", "run in this folder, and not at home"),
    acts("-wd FOLDER", "run there"),
    acts("-v NAME[=VALUE],...", "variables"),
    acts("-V", "all of yours"),
    acts("-hold_jid IDS", "start when these jobs, by id or name, have ended"),
    acts("-hold_jid_ad IDS", "the same: each task waits for the whole of them"),
    acts("-a TIME", "start no sooner than [[CC]YY]MMDDhhmm[.SS]"),
    acts("-p PRIORITY", "among your jobs, from -1023 to 1024"),
    acts("-tc N", "how many tasks may run at once"),
    acts("-r y|n", "run it again if its host is lost"),
    acts("-notify", "send USR1 before suspending it, and USR2 before killing it"),
    acts("-m EVENTS", "mail at the beginning (b), the end (e) or a failure (a), or not (n)"),
    acts("-M ADDRESS", "where that mail goes"),
    acts("-w e|w|n|p|v", "p and v only check the job; what can never run is always refused"),
    acts("-help", "show this"),
    describes("-A ACCOUNT"),
    describes("-P PROJECT"),
    describes("-R y|n"),
    describes("-js SHARE"),
    describes("-ac CONTEXT"),
    describes("-sc CONTEXT"),
    describes("-masterq QUEUES"),
    describes("-binding HOW"),
    refused("-ar ID", "it has no advance reservations"),
    refused("-ckpt NAME", "it takes no checkpoints; a job that exits with 99 is queued again"),
    refused("-dl TIME", "use -p"),
    refused("-jsv SCRIPT", "it runs no verifiers"),
    refused("-dc NAMES", "contexts are only recorded"),
];

const OF_SUBMISSION: &[Opt] = &[
    acts("-t FIRST[-LAST[:STEP]]", "an array"),
    acts("-h", "do not start until released"),
    acts("-b y|n", "the operands are a command, and not a script"),
    acts("-shell y|n", "whether a shell reads that command"),
    acts("-S SHELL", "what reads the script, in place of its #! line"),
    acts("-C PREFIX", "of directives, in place of #$"),
    acts("-terse", "print the id alone"),
    acts("-sync y|n", "wait for the end, and exit as the job does"),
    acts("-now y|n", "give up unless it starts at once"),
    acts("-@ FILE", "more options"),
    acts("-clear", "forget the options so far"),
    refused("-verify", "use -w v"),
    acts("-pty n", "for a terminal, use `qyard run --pty`"),
    acts("-c n", "it takes no checkpoints"),
];

const OF_ALTERATION: &[Opt] = &[
    acts("-h u|U", "hold or release"),
    acts("-u USERS", "all the jobs of these users"),
    refused("-S -b -t -C -shell WHAT", "it is fixed when the job is submitted"),
];
