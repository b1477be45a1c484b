/* A stand-in for NVML with three cards, listed out of the order of their bus. A file
 * $NVML_USERS/UUID holds the pid of a process that computes on that card. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct card { const char *uuid, *name; unsigned bus; };
static struct card cards[] = {
    {"GPU-c", "Tesla T4", 0x81}, {"GPU-a", "NVIDIA A100-SXM4-80GB", 0x07}, {"GPU-b", "NVIDIA A100-SXM4-80GB", 0x0f},
};
struct pci { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; };
struct process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };
enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "550.0"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) { *card = &cards[index]; return SUCCESS; }
int nvmlDeviceGetUUID(struct card *card, char *out, unsigned size) { snprintf(out, size, "%s", card->uuid); return SUCCESS; }
int nvmlDeviceGetName(struct card *card, char *out, unsigned size) { snprintf(out, size, "%s", card->name); return SUCCESS; }

int nvmlDeviceGetMinorNumber(struct card *card, unsigned *minor) { *minor = card - cards; return SUCCESS; }

int nvmlDeviceGetPciInfo_v3(struct card *card, struct pci *pci) {
    memset(pci, 0, sizeof *pci);
    pci->bus = card->bus;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *processes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_USERS"), card->uuid);
    FILE *file = fopen(path, "r");
    unsigned pid, room = *count;
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) *processes = (struct process){.pid = pid};
    return SUCCESS;
}
