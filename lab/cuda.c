/* A stand-in for NVIDIA's libcuda, with only what HTCondor's GPU discovery asks.
 * It lists the cards of /etc/fake-nvml, which nvml.c describes. */
#include <stdio.h>
#include <string.h>

static struct {
    char uuid[80], name[80];
    size_t memory;
    int major, minor;
} cards[16];
static int count;

int cuInit(unsigned flags) {
    FILE *file = fopen("/etc/fake-nvml", "r");
    if (!file || fscanf(file, "%*s")) return 100;
    for (count = 0; count < 16; count++)
        if (fscanf(file, "%79s %zu %d %d %*d %79[^\n]", cards[count].uuid, &cards[count].memory,
                   &cards[count].major, &cards[count].minor, cards[count].name) != 5)
            break;
    return fclose(file);
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *found) { return *found = count, 0; }
int cuDeviceGet(int *card, int index) { return *card = index, 0; }
int cuDeviceGetAttribute(int *value, int which, int card) { return *value = 1, 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int card) { return *bytes = cards[card].memory << 20, 0; }

int cuDeviceGetName(char *name, int length, int card) {
    return snprintf(name, length, "%s", cards[card].name) < 0;
}

int cuDeviceGetPCIBusId(char *id, int length, int card) {
    return snprintf(id, length, "0000:%02d:00.0", card) < 0;
}

int cuDeviceComputeCapability(int *major, int *minor, int card) {
    return *major = cards[card].major, *minor = cards[card].minor, 0;
}

int cuDeviceGetUuid(unsigned char *uuid, int card) {
    const char *text = cards[card].uuid + strlen("GPU-");
    for (int n = 0; n < 16; n++, text += 2) sscanf(text += *text == '-', "%2hhx", &uuid[n]);
    return 0;
}
