//! Tables of the options of `sbatch`, `srun` and `salloc`, including those that Anthill cannot
//! honour.

use super::getopt::OptionTable;

pub(crate) const JOB_OPTIONS: &str = "account,A= begin,b= chdir,D= clusters,M= comment= constraint,C= \
    cpus-per-gpu= cpus-per-task,c= dependency,d= exclude,x= exclusive? extra= tres-per-task= gpus,G= gpus-per-node= \
    gpus-per-task= gres= hold,H job-name,J= mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= \
    nice? nodelist,w= nodes,N= ntasks,n= ntasks-per-gpu= ntasks-per-node= tasks-per-node= \
    oom-kill-step? oversubscribe,s partition,p= quiet,Q reservation= signal= time,t= time-min= use-min-nodes verbose,v \
    wait-all-nodes= distribution,m= licenses,L= qos,q= tmp=";

pub(crate) const FILE_OPTIONS: &str = "error,e= export= input,i= open-mode= output,o=";

pub(crate) const SBATCH_OPTIONS: &str =
    "array,a= ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue test-only wait,W wrap=";

pub(crate) const SRUN_OPTIONS: &str = "cpu-bind= cpu_bind= exact external-launcher jobid= \
    kill-on-bad-exit,K? label,l mpi= overcommit,O overlap preserve-env,E pty test-only unbuffered,u whole";

/// Options that are ignored with a warning, because the job gets the same resources without them.
pub(crate) const IGNORED: &str = "consolidate-segments mem-update= segment= spread-segments stepmgr \
    tres-bind= accel-bind= acctg-freq= bell delay-boot= disable-status,X \
    get-user-env? gpu-bind= gres-flags= hint= kill-command? mcs-label= mem-bind= msg-timeout= \
    no-bell no-kill,k? ntasks-per-core= ntasks-per-socket= prefer= priority= profile= propagate? \
    quit-on-interrupt slurmd-debug= spread-job switches= threads-per-core= wckey=";
pub(crate) const IGNORED_BY_SRUN: &str =
    "bcast-exclude= compress? send-libs? threads,T= treewidth= wait,W=";

/// Options that are errors, because ignoring them would change what the job gets.
pub(crate) const UNSUPPORTED: &str = "container-id= resources= runtime= \
    batch= bb= bbf= bcast? cluster-constraint= container= contiguous \
    core-spec,S= cores-per-socket= cpu-freq= deadline= epilog= export-file= extra-node-info,B= gid= \
    gpu-freq= gpus-per-socket= het-group= immediate,I? mincpus= multi-prog network= \
    no-allocate,Z no-shell nodefile,F= overcommit,O power= prolog= reboot relative,r= \
    resv-ports? sockets-per-node= task-epilog= task-prolog= thread-spec= uid= x11?";
pub(crate) const UNSUPPORTED_BY_SRUN: &str = "async ignore-signals= parsable wait-for-children";

/// The environment variables that set options, without their `SBATCH_` or `SALLOC_` prefix. Each
/// sets the option of the same name, or the one named after `=`.
pub(crate) const VARIABLES: &str = "ACCOUNT ACCTG_FREQ ARRAY_INX=array BATCH CLUSTERS CONSTRAINT \
    CONTAINER CORE_SPEC CPUS_PER_GPU DELAY_BOOT DISTRIBUTION ERROR EXCLUSIVE EXPORT GET_USER_ENV \
    GPU_BIND GPU_FREQ GPUS GPUS_PER_NODE GPUS_PER_TASK GRES GRES_FLAGS HINT INPUT JOB_NAME MEM_BIND \
    MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE=mem NETWORK NO_KILL NO_REQUEUE OPEN_MODE OUTPUT OVERCOMMIT \
    PARTITION POWER PROFILE QOS REQ_SWITCH=switches REQUEUE RESERVATION SIGNAL SPREAD_JOB \
    THREAD_SPEC THREADS_PER_CORE TIMELIMIT=time WAIT WCKEY BURST_BUFFER=bb CONTAINER_ID RUNTIME \
    SEGMENT_SIZE=segment TRES_BIND TRES_PER_TASK";
/// The environment variables, without their `SLURM_` prefix, that set options of any `srun`.
pub(crate) const STEP_VARIABLES: &str = "BCAST CPU_FREQ_REQ=cpu-freq EPILOG EXACT \
    KILL_BAD_EXIT=kill-on-bad-exit LABELIO=label MPI_TYPE=mpi OOM_KILL_STEP OPEN_MODE OVERCOMMIT OVERLAP PROLOG \
    REMOTE_CWD=chdir STDERRMODE=error STDINMODE=input STDOUTMODE=output TASK_EPILOG TASK_PROLOG \
    TIMELIMIT=time";
/// Further `SLURM_` variables that set options of an `srun` outside a job. Inside a job, they
/// describe that job instead.
pub(crate) const JOB_VARIABLES: &str = "ACCOUNT CLUSTERS CONSTRAINT CORE_SPEC CPUS_PER_GPU \
    DEPENDENCY DISTRIBUTION EXCLUSIVE GPU_BIND GPU_FREQ GPUS GPUS_PER_NODE GPUS_PER_TASK GRES HINT \
    IMMEDIATE JOB_NAME MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE=mem NETWORK NNODES=nodes \
    JOB_NUM_NODES=nodes NPROCS=ntasks NTASKS NTASKS_PER_GPU NTASKS_PER_NODE PARTITION QOS \
    RESERVATION SIGNAL THREAD_SPEC THREADS_PER_CORE TRES_BIND TRES_PER_TASK WCKEY";

pub(super) fn table_contains(table: &str, name: &str) -> bool {
    table.split_whitespace().any(|entry| entry.split([',', '=', '?']).next() == Some(name))
}

pub(crate) const TABLES: (&OptionTable, &OptionTable) =
    (&[JOB_OPTIONS, FILE_OPTIONS, SBATCH_OPTIONS], &[IGNORED, UNSUPPORTED]);
