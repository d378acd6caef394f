/* A stand-in for NVIDIA's library, with the calls and layouts of nvml.h.
 *
 * GPU 0 is /dev/nvidia1. It is busy running the process whose id is in the file $NVML_PID_FILE.
 * GPU 1 is /dev/nvidia0, in MIG mode. GPU 2 is /dev/nvidia2, and idle.
 *
 * -DRELEASE=470 or 418 builds only the calls that this release of the driver has.
 * -DGPUS=64 adds idle GPUs, up to that number.
 * -DMIG adds the calls for MIG, and gives GPU 1 two slices. The second runs that process too.
 *
 * GPU 2 has fallen off the bus while the file $NVML_LOST_FILE exists. If the file is empty, only its
 * readings fail, and otherwise the GPU cannot be opened either. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
/* A slice's handle holds this number plus the id of its GPU instance. */
enum { SLICE = 1000, BUSY_SLICE = SLICE + 2 };
typedef const int *device;
#ifndef RELEASE
#define RELEASE 510
#endif
#if RELEASE >= 510
#define GET_MEMORY nvmlDeviceGetMemoryInfo_v2
#define GET_PROCESSES nvmlDeviceGetComputeRunningProcesses_v3
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
#else
#define GET_MEMORY nvmlDeviceGetMemoryInfo
struct memory { unsigned long long total, free, used; };
#endif
#if RELEASE == 470
#define GET_PROCESSES nvmlDeviceGetComputeRunningProcesses_v2
#endif
#if RELEASE >= 470
struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
#else
#define GET_PROCESSES nvmlDeviceGetComputeRunningProcesses
struct process { unsigned pid; unsigned long long bytes; };
#endif
#ifndef GPUS
#define GPUS 3
#endif
static int indexes[GPUS];

/* Whether the GPU is lost, with at least `bytes` in the file. */
static int is_lost(int index, int bytes) {
    const char *path = getenv("NVML_LOST_FILE");
    struct stat file;
    return index == 2 && path && stat(path, &file) == 0 && file.st_size >= bytes;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *gpu) { indexes[index] = index; *gpu = &indexes[index]; return is_lost(index, 1) ? GPU_IS_LOST : SUCCESS; }
int nvmlDeviceGetTemperature(device gpu, int sensor, unsigned *degrees) { *degrees = 40; return is_lost(*gpu, 0) ? GPU_IS_LOST : SUCCESS; }
int nvmlDeviceGetMinorNumber(device gpu, unsigned *minor) { *minor = *gpu >= 2 ? *gpu : !*gpu; return SUCCESS; }
int nvmlDeviceGetPowerUsage(device gpu, unsigned *milliwatts) { *milliwatts = *gpu ? 50000 : 300000; return SUCCESS; }

int nvmlDeviceGetUUID(device gpu, char *uuid, unsigned room) {
    if (*gpu >= SLICE) snprintf(uuid, room, "MIG-%d", *gpu - SLICE);
    else if (*gpu > 2) snprintf(uuid, room, "GPU-%d", *gpu);
    else snprintf(uuid, room, "GPU-%s", (const char *[]){"busy", "mig", "idle"}[*gpu]);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(device gpu, unsigned percent[2]) {
    percent[0] = percent[1] = *gpu ? 0 : 87;
    return *gpu == 1 ? NOT_SUPPORTED : SUCCESS;
}

int GET_MEMORY(device gpu, struct memory *memory) {
    memory->total = *gpu >= SLICE ? 40ULL << 30 : 80ULL << 30;
    memory->used = *gpu && *gpu != BUSY_SLICE ? 0 : 3ULL << 30;
    return SUCCESS;
}

int GET_PROCESSES(device gpu, unsigned *count, struct process *processes) {
    unsigned pid = 0, room = *count;
    FILE *file = *gpu && *gpu != BUSY_SLICE ? NULL : fopen(getenv("NVML_PID_FILE"), "r");
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = (struct process){pid, 2ULL << 30};
    return SUCCESS;
}

#ifdef MIG
int nvmlDeviceGetMigMode(device gpu, unsigned *current, unsigned *pending) { *current = *pending = *gpu == 1; return SUCCESS; }
int nvmlDeviceGetMaxMigDeviceCount(device gpu, unsigned *count) { *count = 7; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(device slice, unsigned *id) { *id = *slice - SLICE; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(device slice, unsigned *id) { *id = 0; return SUCCESS; }

/* The slices are at the indexes 0 and 3, as after others have been destroyed. */
int nvmlDeviceGetMigDeviceHandleByIndex(device gpu, unsigned index, device *slice) {
    static const int slices[] = {SLICE + 1, BUSY_SLICE};
    if (index != 0 && index != 3) return NOT_FOUND;
    *slice = &slices[index != 0];
    return SUCCESS;
}
#endif
