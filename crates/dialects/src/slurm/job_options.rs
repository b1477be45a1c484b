//! The options of `sbatch`, `srun` and `salloc`.

use super::COMMON;
use crate::options::{Opt, Syntax, Table, acts, describes, refused};

pub(super) const SBATCH: Table = Table(Syntax::Leading, &[OF_BATCH, STREAMS, JOB, COMMON]);
pub(super) const SRUN: Table = Table(Syntax::Leading, &[OF_STEP, STREAMS, IN_FOREGROUND, JOB, COMMON]);
pub(super) const SALLOC: Table = Table(Syntax::Leading, &[OF_ALLOCATION, IN_FOREGROUND, JOB, COMMON]);

const AS_OWNER: &str = "a job runs as whoever submits it";
const NO_COUNTERPART: &str = "it has nothing of the kind";

const JOB: &[Opt] = &[
    acts("-J --job-name NAME", "a name to show and select by"),
    acts("-p --partition NAME", "the queue; of several, the first that exists"),
    acts("-t --time TIME", "minutes, or [days-]hours:minutes:seconds"),
    acts("-n --ntasks N", "how many tasks srun starts"),
    acts("-c --cpus-per-task N", "CPUs for each of them"),
    acts("-N --nodes N[-MOST]", "the least must be 1"),
    acts("--ntasks-per-node --tasks-per-node N", "the same as --ntasks"),
    acts("--mincpus N", "at least this many CPUs"),
    acts("-O --overcommit", "book CPUs for one task only"),
    acts("--exclusive [user]", "all the CPUs of a host"),
    acts("--mem SIZE", "memory to book and to be held to, in megabytes without a unit"),
    acts("--mem-per-cpu SIZE", "the same for each CPU"),
    acts("--mem-per-gpu SIZE", "the same for each GPU"),
    acts("-G --gpus [MODEL:]N", "GPUs"),
    acts("--gpus-per-node [MODEL:]N", "the same"),
    acts("--gpus-per-task [MODEL:]N", "GPUs for each task"),
    acts("--cpus-per-gpu N", "CPUs for each GPU"),
    acts("--ntasks-per-gpu N", "tasks for each GPU"),
    acts("--gres NAME[:MODEL][:N],...", "gpu, or a named resource"),
    acts("-L --licenses NAME[:N],...", "named resources"),
    acts("-C --constraint CLASSES", "a&b for both, a|b for either"),
    acts("-w --nodelist HOST", "run on this host"),
    acts("-x --exclude HOSTS", "run on none of these"),
    acts("-d --dependency LIST", "after, afterok, afternotok or afterany, with :ID:ID; singleton"),
    acts("--kill-on-invalid-dep yes", "which is always so"),
    acts("-b --begin TIME", "start no sooner"),
    acts("-H --hold", "do not start until released"),
    acts("--nice [N]", "lower its priority among your jobs"),
    acts("--priority N", "set that priority"),
    acts("-D --chdir --workdir FOLDER", "run there"),
    acts("--signal [B:]SIGNAL[@SECONDS]", "warn its steps, or with B: the script, before the time limit"),
    acts("--mail-type EVENTS", "BEGIN, END, FAIL, ALL or NONE"),
    acts("--mail-user ADDRESS", "where that mail goes"),
    acts("-Q --quiet", "say only what is wrong"),
    describes("-A --account NAME"),
    describes("--comment TEXT"),
    describes("--wckey KEY"),
    describes("-q --qos NAME"),
    describes("--hint HINT"),
    describes("--time-min TIME"),
    describes("--tmp SIZE"),
    describes("--prefer CLASSES"),
    describes("--get-user-env [HOW]"),
    describes("-s --oversubscribe --share"),
    describes("-k --no-kill [off]"),
    describes("-m --distribution HOW"),
    describes("-B --extra-node-info SHAPE"),
    describes("--sockets-per-node N"),
    describes("--cores-per-socket N"),
    describes("--threads-per-core N"),
    describes("--ntasks-per-core N"),
    describes("--ntasks-per-socket N"),
    describes("--mem-bind HOW"),
    describes("--gpu-bind HOW"),
    describes("--gres-flags FLAGS"),
    describes("--switches N"),
    describes("--network KIND"),
    describes("--contiguous"),
    describes("--spread-job"),
    describes("--use-min-nodes"),
    describes("--wait-all-nodes 0|1"),
    describes("--delay-boot MINUTES"),
    describes("--mcs-label LABEL"),
    describes("--profile WHAT"),
    describes("--acctg-freq SECONDS"),
    refused("--reservation NAME", "use a queue that admits only those whom it is for"),
    refused("--deadline TIME", "it removes no job for being late"),
    refused("--gpus-per-socket N", "use --gpus"),
    refused("-F --nodefile FILE", "use --nodelist"),
    refused("--uid --gid NAME", AS_OWNER),
    refused("--container BUNDLE", "start the container in the job"),
    refused("--propagate [LIMITS]", "use `ulimit` in the job, or a queue's default.stack and the like"),
    refused("-S --core-spec --thread-spec N", NO_COUNTERPART),
    refused("--cpu-freq --gpu-freq --power HOW", NO_COUNTERPART),
    refused("--bb --bbf --cluster-constraint WHAT", NO_COUNTERPART),
    refused("--reboot", NO_COUNTERPART),
];

const STREAMS: &[Opt] = &[
    acts("-o --output FILE", "with %j, %A, %a, %x, %u, %N, %s and %t filled in"),
    acts("-e --error FILE", "the same file by default"),
    acts("-i --input FILE", "standard input"),
    acts("--open-mode append|truncate", "whether those files are emptied first"),
    acts("--export ALL|NONE|NAME[=VALUE],...", "the variables that it gets"),
    acts("--test-only", "only check that the job would be taken"),
];

const OF_BATCH: &[Opt] = &[
    acts("-a --array INDICES[%AT_ONCE]", "0-99, 1,5,7 or 0-90:10"),
    acts("--wrap LINE", "run this shell line, and no script"),
    acts("--parsable", "print the id alone"),
    acts("-W --wait", "wait for the end, and exit as the job does"),
    acts("--requeue", "run it again if its host is lost"),
    acts("--no-requeue", "never requeue it"),
    acts("--ignore-pbs", "read no #PBS lines"),
    acts("-h --help", "show this"),
    refused("--export-file FILE", "use --export"),
    refused("--batch CLASSES", "use --constraint"),
];

const IN_FOREGROUND: &[Opt] = &[
    acts("-I --immediate [SECONDS]", "give up unless it starts by then"),
    acts("-h --help", "show this"),
    refused("--x11 [WHICH]", "it forwards no display"),
];

const OF_STEP: &[Opt] = &[
    acts("--pty", "give the job this terminal"),
    acts("-l --label", "put the task's number before each line"),
    acts("-u --unbuffered", "which output always is"),
    acts("--exact", "take only the CPUs that it asks for, as a step always does"),
    acts("--overlap", "share CPUs with other steps"),
    acts("--whole", "take all the job's CPUs"),
    acts("-K --kill-on-bad-exit [0|1]", "end the other tasks when one fails"),
    acts("-E --preserve-env", "leave SLURM_NTASKS as the job has it"),
    acts("--mpi none", "any other is refused for several tasks"),
    acts("--jobid ID", "only the job that it runs in"),
    describes("--cpu-bind --cpu_bind HOW"),
    describes("--accel-bind HOW"),
    describes("-X --disable-status"),
    describes("--quit-on-interrupt"),
    refused("-W --wait SECONDS", "use --kill-on-bad-exit"),
    refused("--multi-prog", "have the program look at SLURM_PROCID"),
    refused("--prolog --epilog --task-prolog --task-epilog PROGRAM", "a queue can have a prologue and an epilogue"),
    refused("--bcast [PATH]", "`qyard run --stage-in` copies files"),
    refused("-r --relative --het-group --resv-ports N", crate::submission::ONE_HOST),
];

const OF_ALLOCATION: &[Opt] = &[
    describes("--bell"),
    describes("--no-bell"),
    refused("--no-shell", "an allocation lasts as long as its command"),
    refused("-K --kill-command [SIGNAL]", "the command is ended with its job"),
];
