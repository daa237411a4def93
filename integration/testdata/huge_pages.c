/* This file is linked into the race-instrumented test build of pks. At startup, the race detector clears 11 MB of
   static memory, which causes 2,700 page faults in each of the thousands of processes that the tests start. Huge pages
   avoid those faults, and save a third of the CPU time of a short command. */
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef MADV_HUGEPAGE
extern char __bss_start, _end;

__attribute__((constructor)) static void enable_huge_pages(void) {
	uintptr_t start = (uintptr_t)&__bss_start & -(uintptr_t)getpagesize();
	madvise((void *)start, (uintptr_t)&_end - start, MADV_HUGEPAGE);
}
#endif
