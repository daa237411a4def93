/* This library replaces bcryptprimitives.dll, which the Go runtime requires and Wine 8 does not provide. */
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T length) {
	return RtlGenRandom(buffer, (ULONG)length);
}
