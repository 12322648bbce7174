// A libamd_smi for AMD's real bindings to load, built against AMD's real header.
#include <amdsmi.h>

#include "gpu_facts.h"

#define GPU ((Handle)handle)
typedef amdsmi_status_t Status;

static Wide listening[64];

void amdsmi_free_name_value_pairs(void *pairs) {}
Status amdsmi_init(uint64_t flags) { return status(0); }

Status amdsmi_get_socket_handles(uint32_t *count, amdsmi_socket_handle *out) {
  *count = fact(0, "count");
  for (Handle gpu = 1; out && gpu <= *count; ++gpu) out[gpu - 1] = (void *)gpu;
  return 0;
}

Status amdsmi_get_processor_handles(amdsmi_socket_handle socket, uint32_t *count, amdsmi_processor_handle *out) {
  if (out) *out = socket;
  return *count = 1, 0;
}

Status amdsmi_get_gpu_device_bdf(amdsmi_processor_handle handle, amdsmi_bdf_t *out) {
  return out->bus_number = GPU, status(GPU);
}

// The driver's nodes run against the PCI buses, so ROCm's first GPU is amdsmi's last.
Status amdsmi_get_gpu_kfd_info(amdsmi_processor_handle handle, amdsmi_kfd_info_t *out) {
  return out->node_id = 100 - GPU, fact(GPU, "hidden") ? AMDSMI_STATUS_NO_PERM : 0;
}

Status amdsmi_get_gpu_enumeration_info(amdsmi_processor_handle handle, amdsmi_enumeration_info_t *out) {
  return sprintf(out->hip_uuid, "GPU-%ld0abcdef01234567", GPU), status(GPU);
}

Status amdsmi_get_gpu_total_ecc_count(amdsmi_processor_handle handle, amdsmi_error_count_t *out) {
  out->correctable_count = 99, out->uncorrectable_count = fact(GPU, "uncorrected");
  return status(GPU);
}

Status amdsmi_get_gpu_bad_page_info(amdsmi_processor_handle handle, uint32_t *count, amdsmi_retired_page_record_t *out) {
  return *count = fact(GPU, "retired"), status(GPU);
}

Status amdsmi_get_gpu_bad_page_threshold(amdsmi_processor_handle handle, uint32_t *out) {
  return (*out = fact(GPU, "threshold")) ? status(GPU) : AMDSMI_STATUS_NO_PERM;
}

Status amdsmi_get_gpu_xgmi_link_status(amdsmi_processor_handle handle, amdsmi_xgmi_link_status_t *out) {
  out->total_links = 2, out->status[0] = AMDSMI_XGMI_LINK_DISABLE;
  out->status[1] = fact(GPU, "link_down") ? AMDSMI_XGMI_LINK_DOWN : AMDSMI_XGMI_LINK_UP;
  return status(GPU);
}

Status amdsmi_get_gpu_activity(amdsmi_processor_handle handle, amdsmi_engine_usage_t *out) {
  return out->gfx_activity = fact(GPU, "busy"), status(GPU);
}

Status amdsmi_get_gpu_process_list(amdsmi_processor_handle handle, uint32_t *count, amdsmi_proc_info_t *out) {
  out->pid = fact(GPU, "pid"), out->memory_usage.vram_mem = fact(GPU, "monitor") ? 0 : 3ull << 30;
  return *count = out->pid > 0, status(GPU);
}

Status amdsmi_init_gpu_event_notification(amdsmi_processor_handle handle) { return status(GPU); }

Status amdsmi_set_gpu_event_notification_mask(amdsmi_processor_handle handle, uint64_t mask) {
  return __atomic_store_n(&listening[GPU], mask, __ATOMIC_SEQ_CST), 0;
}

Status amdsmi_get_gpu_event_notification(int timeout, uint32_t *count, amdsmi_evt_notification_data_t *out) {
  for (Handle gpu = 1; gpu < 64; ++gpu) {
    Wide event = fact(gpu, "event");
    if (event && listening[gpu] & AMDSMI_EVENT_MASK_FROM_INDEX(event) && !unlink(path(gpu, "event")))
      return out->processor_handle = (void *)gpu, out->event = event, *count = 1, 0;
  }
  return *count = 0, AMDSMI_STATUS_NO_DATA;
}
