/* A stand-in for NVIDIA's management library. It computes nothing; it reads out a text file,
 * $FAKE_NVML or else /etc/fake-nvml: the driver's version, then one line a GPU:
 *     UUID MEMORY_MIB MAJOR MINOR PID NAME        (PID is 0 for a free GPU)
 * A process "uses" a GPU by writing the file $FAKE_NVML.UUID, or else /tmp/fake-nvml.UUID:
 *     PID PERCENT MIB WATTS                       (-1 for what the device cannot report;
 *                                                  a PID below 0 draws, as a desktop does)
 * That holds for as long as the process lives. A file that says `hang`, `crash` or `lost` makes the
 * driver do so. A UUID that starts with MIG- is a slice, which only its UUID finds.
 */
#include <nvml.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct nvmlDevice_st {
    char uuid[80], name[80];
    unsigned long long memory;
    int major, minor, pid;
};

static struct nvmlDevice_st cards[16];
static unsigned count, whole;
static char driver[32];

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("FAKE_NVML") ? getenv("FAKE_NVML") : "/etc/fake-nvml", "r");
    if (!file || fscanf(file, "%31s", driver) != 1) return NVML_ERROR_DRIVER_NOT_LOADED;
    for (count = whole = 0; count < 16; count++) {
        struct nvmlDevice_st *card = &cards[count];
        if (fscanf(file, "%79s %llu %d %d %d %79[^\n]", card->uuid, &card->memory, &card->major,
                   &card->minor, &card->pid, card->name) != 6)
            break;
        whole += strncmp(card->uuid, "MIG-", 4) != 0;
    }
    fclose(file);
    return NVML_SUCCESS;
}

struct use {
    int lost, pid, percent, watts;
    long long memory;
};

static struct use use_of(nvmlDevice_t card) {
    struct use idle = {.pid = card->pid, .memory = card->pid ? 256 : 0, .watts = 25}, said = {0};
    char path[512], line[128] = "";
    snprintf(path, sizeof path, "%s.%s", getenv("FAKE_NVML") ?: "/tmp/fake-nvml", card->uuid);
    FILE *file = fopen(path, "r");
    if (!file) return idle;
    if (!fgets(line, sizeof line, file)) line[0] = 0;
    fclose(file);
    while (!strncmp(line, "hang", 4)) pause();
    if (!strncmp(line, "crash", 5)) raise(SIGKILL);
    idle.lost = !strncmp(line, "lost", 4);
    int read = sscanf(line, "%d %d %lld %d", &said.pid, &said.percent, &said.memory, &said.watts);
    snprintf(path, sizeof path, "/proc/%d", abs(said.pid));
    return read == 4 && !access(path, F_OK) ? said : idle;
}

static nvmlReturn_t outcome(struct use use, long long value) {
    return use.lost ? NVML_ERROR_GPU_IS_LOST : value < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t result) { return "error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "%s", driver);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *found) {
    *found = whole;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *card) {
    if (index >= whole) return NVML_ERROR_INVALID_ARGUMENT;
    *card = &cards[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *card) {
    for (*card = cards; *card < cards + count; ++*card)
        if (!strcmp((*card)->uuid, uuid)) return NVML_SUCCESS;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t card, char *uuid, unsigned length) {
    snprintf(uuid, length, "%s", card->uuid);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t card, unsigned *minor) {
    *minor = card - cards;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t card, char *name, unsigned length) {
    snprintf(name, length, "%s", card->name);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t card, nvmlMemory_t *memory) {
    struct use use = use_of(card);
    *memory = (nvmlMemory_t){.total = card->memory << 20, .used = use.memory << 20};
    memory->free = memory->total - memory->used;
    return outcome(use, use.memory);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t card, nvmlUtilization_t *rates) {
    struct use use = use_of(card);
    *rates = (nvmlUtilization_t){.gpu = use.percent};
    return outcome(use, card < cards + whole ? use.percent : -1);
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t card, unsigned *milliwatts) {
    struct use use = use_of(card);
    *milliwatts = use.watts * 1000;
    return outcome(use, card < cards + whole ? use.watts : -1);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t card, int *major, int *minor) {
    *major = card->major;
    *minor = card->minor;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t card, unsigned *found,
                                                     nvmlProcessInfo_t *users) {
    struct use use = use_of(card);
    unsigned room = *found;
    if (use.lost) return NVML_ERROR_GPU_IS_LOST;
    *found = use.pid > 0;
    if (*found > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    if (*found) users[0] = (nvmlProcessInfo_t){.pid = use.pid, .usedGpuMemory = use.memory << 20};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t card, unsigned *found,
                                                      nvmlProcessInfo_t *users) {
    struct use use = use_of(card);
    unsigned room = *found;
    *found = use.pid < 0;
    if (*found > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    if (*found) users[0] = (nvmlProcessInfo_t){.pid = -use.pid, .usedGpuMemory = use.memory << 20};
    return NVML_SUCCESS;
}

/* HTCondor's GPU discovery asks for these too. */
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t card, unsigned *most) {
    *most = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t card, nvmlClockType_t kind, unsigned *mhz) {
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t card, nvmlEnableState_t *now,
                                  nvmlEnableState_t *next) {
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t card, nvmlPciInfo_t *pci) {
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t card, nvmlSamplingType_t kind,
                                  unsigned long long since, nvmlValueType_t *type, unsigned *found,
                                  nvmlSample_t *samples) {
    return NVML_ERROR_NOT_SUPPORTED;
}
