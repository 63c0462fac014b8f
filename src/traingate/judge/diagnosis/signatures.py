"""What failures print. A line belongs to the first signature that it matches.

Phrases are parted by `|` or a line break and are matched in their own letter case. In a phrase, `*` stands for some
text, `#` for a number, and `^` and `$` for the ends of the line. Any other Python exception is `code`.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

from traingate.model.causes import Cause


class Tier(IntEnum):
    """How much a line says about the root cause, most first."""

    SCHEDULER = auto()  # the word of what runs the job
    SPECIFIC = auto()  # an error that names its cause
    ERROR = auto()  # any other exception, or a native crash
    HINT = auto()  # a warning, which explains a failure only if no error does
    AFTERMATH = auto()  # what a rank dies of when something went wrong elsewhere
    ECHO = auto()  # a peer has gone
    STOPPED = auto()  # somebody sent a signal
    EXIT = auto()  # a launcher reports that its child failed; before STOPPED, it is why the signal was sent
    TRACEBACK = auto()  # the start of a traceback whose exception is cut off or has an unusual name
    ASIDE = auto()  # something optional may be missing; it explains only a failure that follows at once, unexplained
    NOISE = auto()  # an exception that is quoted in a warning


@dataclass(frozen=True)
class Signature:
    cause: Cause
    tier: Tier
    phrases: str
    permanent: bool = False  # another attempt would end the same way
    survivable: bool = False  # programs often catch and print it, and go on
    even_as_warning: bool = False  # it keeps its tier on a line that is marked as a warning
    grave: bool = False  # it explains a failure that nothing else does, even if some steps were logged after it
    winds_down: bool = False  # a job that prints it may still log a step or two as it ends


def _scheduler(cause: Cause, phrases: str, *, permanent: bool = False) -> Signature:
    return Signature(cause, Tier.SCHEDULER, phrases, permanent=permanent, grave=cause is not Cause.IMAGE_PULL)


SIGNATURES = (
    # Boilerplate that lists several possible causes, and must not be taken for one of them.
    Signature(Cause.NETWORK, Tier.ECHO, "preempted/died/restarted | preempted, or crashed | due to a preemption in"),
    # No network lies between two ranks that meet on loopback.
    Signature(Cause.UNKNOWN, Tier.ECHO, "closed by peer [127.0. | Read error [127.0.*reset by peer"),
    Signature(Cause.HOST_OOM, Tier.AFTERMATH, "killed by SIGKILL by OOM killer | (1)*killed by the OOM killer"),
    _scheduler(
        Cause.TIME_LIMIT,
        """DUE TO TIME LIMIT | DUE TO TIMELIMIT | job killed: walltime | TERM_RUNLIMIT | Reason:*DeadlineExceeded
        longer than*specified deadline | exceeded the maximum execution time | ran longer than the maximum time
        execution took longer than | action*has timed out after | Build timed out | MaxRuntimeExceeded
        Timed out and not checkpointable | Job not requeued because: timed-out | State: TIMEOUT | exceeded*h_rt
        Failed: Timeout ># | has exceeded its time limit""",
    ),
    _scheduler(
        Cause.PREEMPTED,
        """DUE TO PREEMPTION | imminent node shutdown | PreemptionByScheduler | Preempted by | Preempted in order to
        Preempted to accommodate | was preempted | has been preempted | instances.preempted | state PREEMPTED
        State: PREEMPTED | state: PREEMPTED | state "PREEMPTED" | TERM_PREEMPT | SpotInterruption | Spot interruption
        pot instance interruption | pot instance termination | pot Instance*reclaimed | TerminationByKubelet
        EvictionByEvictionAPI | runner has received a shutdown signal | Host EC2*terminated | eceived preemption notice
        TPU*maintenance event | termination is imminent | Job is preempted | in state TERMINATED
        DUE TO JOB REQUEUE | got pre-empted | PreemptionError""",
    ),
    _scheduler(
        Cause.NODE_FAILURE,
        """DUE TO NODE FAILURE | Node failure on | due to node failure | NODE_FAIL | NodeLost | NodeNotReady
        which was running pod*is unresponsive | has been marked dead | missed too many heartbeats | NodeDiedError
        DeletionByTaintManager | lost communication with the server | We stopped hearing from agent
        ORTE has lost communication with | PRTE has lost communication with | node no longer exists
        ORTE daemon has unexpectedly failed | compute.instances.hostError""",
    ),
    _scheduler(
        Cause.HOST_OOM,
        """oom-kill | oom_kill event | OOMKilled | OOM Killed | ut of memory: Kill | task*: Out Of Memory
        Exceeded job memory limit | Exceeded step memory limit | exceeded memory limit | TERM_MEMLIMIT
        State: OUT_OF_MEMORY | node running low on memory | low on resource: memory | job killed: mem
        killed due to memory pressure | OutOfMemoryError: Container killed""",
    ),
    _scheduler(Cause.DISK_FULL, "low on resource: ephemeral-storage | ephemeral local storage usage exceeds"),
    _scheduler(
        Cause.IMAGE_PULL,
        """pull access denied | manifest unknown | manifest for*not found | InvalidImageName | ErrImageNeverPull
        invalid reference format | requested access to the resource is denied | unauthorized: authentication required
        no basic auth credentials | no matching manifest for | ailed to pull*not found | ailed to pull*nauthorized
        ailed to pull*Forbidden | URL*returned error code: 401 | URL*returned error code: 403
        URL*returned error code: 404 | Invalid image reference | unauthorized: incorrect username""",
        permanent=True,
    ),
    _scheduler(
        Cause.IMAGE_PULL,
        """ImagePullBackOff | ErrImagePull | ailed to pull image | ailed to pull and unpack image | toomanyrequests
        failed to import docker image | Back-off pulling image | CannotPullContainerError | rror pulling image
        Docker pull failed | Error response from daemon: Get | Error response from daemon: Head
        failed to resolve reference | Error: initializing source docker | Unable to handle docker://
        While making image from oci registry | trying and failing to pull image""",
    ),
    # Some programs drop a batch that doesn't fit and go on, which the steps that follow show.
    Signature(
        Cause.DEVICE_OOM,
        Tier.SPECIFIC,
        """CUDA out of memory | HIP out of memory | XPU out of memory | MPS backend out of memory | NPU out of memory
        CUDA error: out of memory | HIP error: out of memory | CUDA_ERROR_OUT_OF_MEMORY | cudaErrorMemoryAllocation
        hipErrorOutOfMemory | torch.OutOfMemoryError | cuda.OutOfMemoryError | Cuda failure*out of memory
        CUDA*: out of memory | CUBLAS_STATUS_ALLOC_FAILED | CUDNN_STATUS_ALLOC_FAILED | OOM when allocating
        RESOURCE_EXHAUSTED*ut of memory | RESOURCE_EXHAUSTED*allocat | Resource exhausted*ut of memory
        out of memory in memory space | Attempting to reserve*at the bottom of memory | Exceeded hbm capacity
        Failed to CUDA calloc | Failed to allocate memory for requested buffer
        Allocation failed for size | ERROR_OUT_OF_DEVICE_MEMORY | Failed to allocate*on device | NRT_RESOURCE
        Failed to allocate DEVICE memory | TDRV:dmem_alloc | HSA_STATUS_ERROR_OUT_OF_RESOURCES
        Out of memory allocating*bytes | Out of memory error on GPU | Dst tensor is not initialized
        No available memory for the cache blocks | exceeds*HBM limit | _ERROR_OUT_OF_RESOURCES
        is smaller than requested bytes of | CommandBufferCallbackErrorOutOfMemory | less than desired GPU memory""",
    ),
    Signature(
        Cause.HOST_OOM,
        Tier.SPECIFIC,
        """insufficient shared memory | out of shared memory | Cannot allocate memory | can't allocate memory
        DefaultCPUAllocator: not enough memory | ^MemoryError | ArrayMemoryError | : MemoryError | std::bad_alloc
        Unable to allocate*for an array | killed by signal: Killed | killed by signal: Bus error
        unable to write to file </torch_ | while creating shared memory segment | unable to allocate shared memory
        failed to extend /dev/shm | ArrowMemoryError | memory allocation of # bytes failed
        paging file is too small""",
    ),
    Signature(
        Cause.DISK_FULL,
        Tier.SPECIFIC,
        """o space left on device | isk quota exceeded | PytorchStreamWriter failed writing | unexpected pos # vs
        Not enough disk space | database or disk is full | not enough space on the disk | StorageFull | ENOSPC
        basic_ios::clear: iostream error | OSError: # requested and # written""",
        grave=True,
    ),
    Signature(
        Cause.HARDWARE,
        Tier.SPECIFIC,
        """ncorrectable ECC | ECC_UNCORRECTABLE | cudaErrorECCUncorrectable | ncorrectable NVLink | NVLINK_UNCORRECTABLE
        fallen off the bus | GPU is lost | nable to determine the device handle | GPU requires reset | double bit ECC
        Double Bit ECC | over nvlink or a hardware error | CUDA_ERROR_CONTAINED | Xid*: 48, | Xid*: 62, | Xid*: 63,
        Xid*: 64, | Xid*: 74, | Xid*: 79, | Xid*: 92, | Xid*: 94, | Xid*: 95, | Xid*: 119, | Xid*: 120, | Xid*: 140,
        Xid*: 145, | Xid*: 149, | Xid*: 154, | PCIe Bus Error: severity=Uncorrect
        SXid*Fatal | HW Exception by GPU | GPU Hang | amdgpu*GPU reset | uncorrectable hardware error | NRT_EXEC_HW_ERR
        ncorrectable memory error | ncorrectable HBM | Machine check events | [Hardware Error] | ICI link*down
        TPU*is unhealthy | ERROR_DEVICE_LOST | RmInitAdapter failed | row remapping fail | NRT_HW_ERROR
        SLICE_FAILURE_CHIP""",
        even_as_warning=True,
        grave=True,
    ),
    Signature(
        Cause.DRIVER,
        Tier.SPECIFIC,
        """Driver/library version mismatch | unsupported display driver | forward compatibility was attempted
        system not yet initialized | couldn't communicate with the NVIDIA driver | SYSTEM_DRIVER_MISMATCH""",
        even_as_warning=True,
    ),
    Signature(
        Cause.DRIVER,
        Tier.SPECIFIC,
        """driver version is insufficient | driver on your system is too old | Found no NVIDIA driver
        No CUDA GPUs are available | No HIP GPUs are available | No XPU devices are available | no GPUs found
        no CUDA-capable device | no ROCm-capable device | no GPU resources available | Failed to initialize NVML
        CUDA driver initialization failed | CUDA unknown error | could not select device driver | nvidia-container-cli:
        Error: libcuda.so | Error: libnvidia-ml.so | NVMLError_ | Error: Unable to initialize backend
        TPU initialization failed | No TPU devices | TPU is already in use | No supported gpu backend found
        busy or unavailable | compiled with an unsupported toolchain | cudaErrorInsufficientDriver | hipErrorNoDevice
        Neuron Runtime could not be initialized | NRT:nrt_init | Device acquire failed | Unable to open /dev/kfd
        kernel version*does not match DSO version | No visible GPU devices | unresolvable CDI devices
        but torch.cuda.is_available() is False | NeuronCore(s) not available""",
    ),
    Signature(Cause.DRIVER, Tier.HINT, "CUDA initialization: | Can't initialize NVML | ROCk module is NOT loaded"),
    Signature(
        Cause.NAN_LOSS,
        Tier.SPECIFIC,
        """found NaN in | found Inf in | Unexpected result nan | Unexpected result inf | returned nan values in its
        oss is NaN | oss is nan | oss is NAN | oss is inf$ | oss is inf, | oss is not finite
        oss became infinite or NaN
        oss became NaN | NaN loss | nan loss | NaN or Inf found in loss | NaN detected | NaN encountered
        on-finite loss | loss scale already at minimum | Minimum loss scale reached | gradients are Nan/Inf
        FloatingPointError | Tensor had NaN values | Invalid loss, terminating | NanLossDuringTrainingError
        is non-finite, so it cannot be clipped | Detected inf/nan | probability tensor contains either
        NaN in loss | NaN values in loss | Error:*contains NaN | Error:*NaN gradient | Error: Expected parameter*nan
        constraint Real(), but found invalid""",
    ),
    Signature(
        Cause.AUTH,
        Tier.SPECIFIC,
        """gated repo | GatedRepoError | 401 Client Error | 403 Client Error | HTTP Error 401 | HTTP Error 403
        401 Unauthorized | 403 Forbidden | response code 401 | response code 403 | returned error: 401
        returned error: 403 | Invalid user token | Invalid username or password | Invalid credentials
        LocalTokenNotFoundError | Token is required | is not a valid model identifier | api_key not configured
        No API key configured | API key must be | AuthenticationError | uthentication failed | NoCredentialsError
        Unable to locate credentials | (AccessDenied) | (ExpiredToken) | InvalidAccessKeyId | SignatureDoesNotMatch
        (403) when calling | DefaultCredentialsError | RefreshError | does not have storage. | PERMISSION_DENIED
        Permission denied (publickey | could not read Username | exceptions.Forbidden | is a gated dataset
        is restricted*ou must | user is not logged in | token has expired | Anonymous caller does not
        wandb*ermission denied | Client error '401 | Client error '403 | error code 401 | error code 403
        Token has expired | is not authorized to perform | PermissionError: Access Denied | PermissionError: Forbidden
        Could not find kaggle.json""",
        survivable=True,
    ),
    Signature(
        Cause.COMPILE,
        Tier.SPECIFIC,
        """nvcc fatal | Error building extension | Error compiling objects for extension | ninja: build stopped
        fatal error:*No such file or directory | compilation terminated | BackendCompilerFailed | InductorError
        CppCompileError | LoweringException | CompilationError | CompileError | InvalidCxxCompiler | ptxas fatal
        ptxas*error | PTXASError | Mosaic failed to compile | MosaicError | compile permanent error | LLVM ERROR
        Failed to find C compiler | PassManager::run failed | OutOfResources: out of resource | Compiler status ERROR
        Compiler status FAIL | neuronx-cc*failed with | Failed compilation with | RunNeuronCCImpl | [NCC_
        Compilation failure | JIT compilation failed | libdevice not found | nvrtc: error | NVRTC_ERROR_COMPILATION
        _dynamo.exc.Unsupported | InternalTorchDynamoError | error: command*gcc*failed | error: command*nvcc*failed
        error: command*g++*failed | .cu(#): error | .cpp:#:#: error: | .cu:#:#: error: | .h:#:#: error:
        unsupported GNU version | Graph compile failed | ld: cannot find | RecompileLimitExceeded
        neuronx-cc terminated abnormally | Internal tensorizer error | ompilation failed | Command '['neuronx-cc
        Command '['ninja' | Command '['*gcc', | Command '['*g++', | failed to legalize operation
        Code object build failed""",
    ),
    Signature(
        Cause.DOWNLOAD,
        Tier.SPECIFIC,
        """404 Client Error | HTTP Error 404 | returned error: 404 | ERROR 404 | (NoSuchKey) | (404) when calling
        RevisionNotFoundError | .EntryNotFoundError | CERTIFICATE_VERIFY_FAILED""",
        permanent=True,
        survivable=True,
    ),
    Signature(
        Cause.DOWNLOAD,
        Tier.HINT,
        """thrown while requesting | Retrying (Retry( | Got disconnected from remote data host
        Trying to resume download""",
    ),
    Signature(
        Cause.DOWNLOAD,
        Tier.SPECIFIC,
        """429 Client Error | Too Many Requests | # Server Error | HTTP Error 5 | HTTP Error 429 | HfHubHTTPError
        HTTPSConnectionPool( | HTTPConnectionPool( | Max retries exceeded with url | LocalEntryNotFoundError
        couldn't connect to 'http | Couldn't reach | urlopen error | IncompleteRead | ChunkedEncodingError
        ContentTooShortError | RemoteDisconnected | requests.exceptions.Conn | requests.exceptions.SSL | ReadTimeout
        httpx.Connect | RemoteProtocolError | ClientPayloadError | ClientConnectorError | FSTimeoutError
        Error:*hf://datasets/ | Consistency check failed | NonMatchingChecksumError | Error:*rror downloading
        ailed to download | URL fetch failure | Could not resolve host | unable to resolve host address | curl: (#)
        EndpointConnectionError | (SlowDown) | CondaHTTPError | Failed to fetch | RPC failed; curl | early EOF
        CAS service error | invalid hash value | File not found or corrupted | 503 Service Unavailable
        .ServiceUnavailable: | ssl.SSLError | ssl.SSLEOFError | Error: Connection broken
        Server error '5 | ClientResponseError: 5 | ClientResponseError: 429 | response code 429 | response code 5#
        ConnectTimeoutError | ResponseStreamingError | FileURLRetrievalError""",
        survivable=True,
    ),
    # TensorFlow raises it for a full disk and for HTTP 429 too, which the rows above have taken.
    Signature(Cause.DEVICE_OOM, Tier.SPECIFIC, "ResourceExhaustedError"),
    Signature(Cause.QUEUE_TIMEOUT, Tier.HINT, "FailedScheduling"),
    Signature(
        Cause.DEPENDENCY,
        Tier.SPECIFIC,
        """ModuleNotFoundError | ImportError: | No module named | undefined symbol | Error:*cannot open shared object
        error while loading shared libraries | ResolutionImpossible | No matching distribution found
        Could not find a version that satisfies | conflicting dependencies | No solution found when resolving
        PackageNotFoundError | PackagesNotFoundError | DistributionNotFound | VersionConflict | UnsatisfiableError
        version `GLIBC | version `CXXABI | : command not found | binary incompatibility | no kernel image is available
        not compiled with CUDA enabled | Error: Failed to import | operator torchvision::nms does not exist
        AttributeError: module*has no attribute | CUDAMismatchException | mismatches the version that was used
        compiled with different CUDA | cuDNN version incompatibility | Loaded runtime CuDNN library
        Could not load library libcu | Descriptors cannot*be created directly | requires a different Python
        Transformers does not recognize this architecture | Error:*requires jaxlib | Error: jaxlib*version
        invalid device function | executable file not found in | Failed building wheel | metadata-generation-failed
        : exec: *: not found
        Ninja is required | CUDA_HOME*not set | CUDA_HOME does not exist | doesn't have NCCL built in
        Error: Numpy is not available | compiled using NumPy 1.x cannot be run
        CUDA Setup failed | is used but incompatible | Mismatched PJRT plugin | require users to upgrade torch
        not a supported wheel on this platform | DO NOT MATCH THE HASHES | wasn't build with CUDA support
        cuDNN version mismatch | CUDNN_STATUS_VERSION_MISMATCH | cuDNN compiled (#) and runtime
        kernel image is invalid""",
        survivable=True,
    ),
    # Mistakes that look like faults of the device or the network.
    Signature(
        Cause.CODE,
        Tier.SPECIFIC,
        """device-side assert triggered | thread: [*Assertion ` | Duplicate GPU detected
        invalid device ordinal | illegal memory access | CUDA_ERROR_ILLEGAL_ADDRESS
        misaligned address | ddress already in use | EADDRINUSE | Detected mismatch between collectives""",
    ),
    Signature(
        Cause.CODE,
        Tier.ERROR,
        """: can't open file | : error: unrecognized arguments | : error: argument | : error: the following arguments
        panicked at | syntax error near | : unbound variable | ncclInvalidUsage | ncclInvalidArgument
        exited unexpectedly with exit code | aborting with error""",
    ),
    Signature(
        Cause.SEGFAULT,
        Tier.ERROR,
        """egmentation fault | SIGSEGV | exitcode: -11 | exitcode  : -11 | return code = -11 | exit code -11
        on signal 11 | segfault at | Segfault encountered | double free or corruption | free(): invalid
        corrupted size vs. prev_size | malloc(): | munmap_chunk(): | Illegal instruction | SIGILL | SIGBUS
        Fatal Python error: Bus error | Bus error*(core dumped) | stack smashing detected | Memory access fault by GPU
        exception: access violation | exit code 139 | ^Bus error$ | exit code -1073741819
        exit status 3221225477 | return code = -7 | exitcode: -7""",
        even_as_warning=True,
    ),
    Signature(
        Cause.NETWORK,
        Tier.HINT,
        """NET/IB : Got completion | NET/IB: Got completion | NET/IB : Got async | NCCL WARN NET/OFI
        IBV_WC_RETRY_EXC_ERR
        NCCL WARN*Call to ibv_ | NCCL WARN*Connect to | NCCL WARN*no socket interface | UCX  ERROR | port error
        No route to host | caused connection abort""",
    ),
    Signature(
        Cause.COLLECTIVE_TIMEOUT,
        Tier.AFTERMATH,
        """ollective operation timeout | milliseconds before timing out | watchdog got stuck | rror*NCCL timeout
        Timed out waiting #ms for | failed to pass monitoredBarrier | Barrier timed out | NCCL operations have failed or
        timeout*detected by watchdog | Observed flight recorder dump signal | One or more tensors were submitted
        Termination timeout for*exceeded | rendezvous*may be stuck | Timed out initializing process group in store
        Error: wait timeout after | Operation timed out!""",
    ),
    # The kernel's killer leaves no word in the job's own log, and is by far the commonest sender of SIGKILL.
    Signature(
        Cause.HOST_OOM,
        Tier.AFTERMATH,
        """^Killed$ | ] Killed$ | ]Killed$ | #Killed$ | : # Killed | :  *# Killed | : Killed$
        zsh: killed | ^[#]*# killed
        Signal 9 (SIGKILL) | exitcode: -9 | exitcode  : -9
        return code = -9 | died with <Signals.SIGKILL | terminated with signal SIGKILL | on signal 9 (Killed)
        exit code -9 | exit code 137 | DataLoader worker*exited unexpectedly""",
    ),
    Signature(
        Cause.NETWORK,
        Tier.ECHO,
        """ncclRemoteError | ncclSystemError | remote process exited | unhandled system error | DistNetworkError
        onnection closed by peer | onnection closed by remote peer | onnection reset by peer | Error:*onnection refused
        Error:*onnection timed out | Error:*etwork is unreachable
        Socket Timeout | client socket has timed out | client socket has failed to connect to any | DistStoreError
        RendezvousConnectionError | RendezvousTimeoutError | RendezvousClosedError | connectFullMesh failed
        NCCL communicator was aborted | Error:*Broken pipe | failed to connect to all addresses | Socket closed
        rror:*failure in name resolution | rror:*Name or service not known | DEADLINE_EXCEEDED | failed to recv, got 0
        distributed service detected fatal errors | DistBackendError: | NCCL error | NCCL Error | ncclInternalError
        Error: UNAVAILABLE | UnavailableError | HorovodInternalError | Connection was likely closed
        heartbeat timeout | async NCCL error | NCCL operation*failed | Transport endpoint is not connected""",
    ),
    Signature(
        Cause.KILLED,
        Tier.STOPPED,
        """CANCELLED AT | KeyboardInterrupt | SignalException | eceived SIGTERM | eceived termination signal
        death signal | ^Terminated$ | ]Terminated$ | #Terminated$ | ^Hangup$ | zsh: terminated
        killed by signal: Terminated | # Terminated*python | # Terminated*torchrun
        The operation was canceled | TERM_OWNER
        srun: forcing job termination | srun: Job step aborted | srun: error:*: Terminated | failed (exitcode: -15)""",
        winds_down=True,
    ),
    Signature(Cause.UNKNOWN, Tier.EXIT, "Exception during training", winds_down=True),  # Detectron2
    Signature(Cause.CODE, Tier.EXIT, "Check failed: | : F tensorflow/ | : F external/ | : F *tensorflow*.cc:#]"),
    Signature(
        Cause.UNKNOWN,
        Tier.EXIT,
        """ChildFailedError | failed (exitcode: | exits with return code | returned non-zero exit status
        CalledProcessError | ProcessRaisedException | ProcessExitedException | Exited with exit code | ActorDiedError
        RayActorError | terminate called | (core dumped) | Fatal Python error | ^Aborted$
        line #:*# Aborted | Child process*terminated with code | Process finished with exit code
        exited with non-zero status | noticed that process rank | MPI_ABORT was invoked | BrokenProcessPool | ^EOFError
        Process completed with exit code | ERROR: Job failed
        exited with exit code | raining failed | raining FAILED | "status": "aborted" | run_stop*"status": "failed"
        run_stop*aborted | Check failure stack trace | [CUDA ERROR] | Error executing job with overrides
        command terminated with exit code | make: *] Error # | Error: Caught*in DataLoader worker""",
    ),
)

# For an exception, or a failed job's last lines, that no signature knows: regexes in any letter case.
BY_WORDS = (
    (Cause.NAN_LOSS, r"\bnans?\b.{0,60}(?:loss|grad|output|logit|detect|found|encounter)|training diverged"),
    (Cause.NAN_LOSS, r"(?:loss|grad|norm|output|logit|found|detect).{0,60}\b(?:nans?|inf|non-?finite|not finite)\b"),
    (Cause.DEVICE_OOM, r"\b(?:gpu|cuda|device|hbm|vram|[thxn]pu)\b.{0,80}(?:out of|not enough|insufficient) memory"),
    (Cause.DEVICE_OOM, r"(?:out of|not enough|insufficient|allocate).{0,40}\b(?:gpu|device|hbm|vram)\b|\bcuda oom"),
    (Cause.HOST_OOM, r"(?:out of|not enough|insufficient) (?:host |system )?(?:memory|ram)|\boom\b|memory limit"),
    (Cause.DISK_FULL, r"disk (?:is )?full|(?:out of|not enough|insufficient|no) (?:free )?(?:disk|storage) space"),
    (Cause.HARDWARE, r"\becc (?:error|fail)|hardware (?:error|fail|fault)|\bxid\b|(?:device|gpu) (?:is |was )?lost"),
    (Cause.PREEMPTED, r"\bpre-?empted\b|preemption (?:notice|signal|event|detect)"),
    (Cause.PREEMPTED, r"\bspot\b.{0,40}(?:interrupt|terminat|reclaim|evict)"),
    (Cause.NODE_FAILURE, r"\bnode\b.{0,60}\b(?:died|is dead|is down|went down|unresponsive|not responding|was lost)"),
    (Cause.TIME_LIMIT, r"(?:time|wall ?clock) limit|wall ?time.{0,40}exceed|exceeded.{0,40}(?:run|wall) ?time"),
    (Cause.IMAGE_PULL, r"(?:fail\w*|unable|error|cannot|could not).{0,20}pull\w*.{0,20}\bimage"),
    (Cause.AUTH, r"\bunauthori[sz]ed\b|\bunauthenticated\b|not logged in"),
    (Cause.AUTH, r"(?:invalid|expired|missing) (?:api.key|access token|credentials)"),
    (Cause.DOWNLOAD, r"(?:fail\w*|unable|error|cannot|could not|couldn't).{0,20}\bdownload(?:ing)? "),
    (Cause.DOWNLOAD, r"\bdownload .{0,40}(?:fail|timed out)"),
    (Cause.DRIVER, r"\b(?:cuda|nvidia|gpu|rocm|neuron|habana) driver"),
    (Cause.DRIVER, r"\bno (?:cuda |gpu )?(?:gpus?|devices?) (?:was |were )?(?:found|detected|available)"),
    (Cause.COMPILE, r"(?:fail\w*|unable) to (?:compile|lower)\b|compil(?:e|er|ation) (?:error|fail)"),
    (Cause.DEPENDENCY, r"\bpip install\b|is not installed|requires .{0,40}(?:>=|version)|incompatible version"),
)
