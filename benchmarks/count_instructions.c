/* A qemu plugin. At each call of getppid, it prints how many instructions ran since the last. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

/* Debian ships no header for these, which are version 1 of the interface (qemu 7). */
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*)(uint64_t, unsigned, int64_t));
void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int add, uint64_t *to, uint64_t amount);
size_t qemu_plugin_tb_n_insns(const void *block);

enum { GETPPID_ON_AARCH64 = 173 };

int qemu_plugin_version = 1;
static uint64_t count;

static void on_block(uint64_t id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, 0, &count, qemu_plugin_tb_n_insns(block));
}

static void on_system_call(uint64_t id, unsigned core, int64_t number) {
    if (number == GETPPID_ON_AARCH64) {
        printf("%" PRIu64 "\n", count);
        fflush(stdout);
        count = 0;
    }
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_block);
    qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
    return 0;
}
